"""What `report` and `compare` print."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from anycomm.harness.report import _words
from anycomm.harness.report._compare import Change, Comparison
from anycomm.harness.report._read import STATUSES, Findings
from anycomm.harness.report._series import contests, curves
from anycomm.harness.report._winners import stretches

_VERDICTS = {
    "slower": ("REGRESSION", "bold red"),
    "faster": ("faster", "green"),
    "noise": ("inside the noise", "yellow"),
    "same": ("", ""),
}


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(_words.printable(text), style), soft_wrap=True)


def show_findings(found: Findings, out: Console, errors: Console) -> None:
    for name, run in found.runs.items():
        ops = ", ".join(dict.fromkeys(result.op or "unknown operation" for result in run.results))
        say(out, f"{name}: {_words.counted(len(run.results), 'result')} ({ops})")
    for name, checks in found.checks.items():
        counts = Counter(check.status for check in checks)
        say(out, f"{name}: " + ", ".join(f"{counts[status]} {status}" for status in STATUSES))
    for contest in contests(curves(found.runs)):
        if len(contest.curves) > 1:
            say(out, contest.key.title, "bold")
            for stretch in stretches(contest):
                say(out, f"  {stretch}")
    for warning in (*found.warnings, *found.wrong_data()):
        say(errors, f"warning: {warning}", "yellow")


def show_comparison(
    found: Comparison, out: Console, errors: Console, *, everything: bool, failed: bool
) -> None:
    series = None
    for change in found.changes:
        if everything or change.verdict != "same":
            if change.series != series:
                say(out, series := change.series, "bold")
            say(out, _line(change), _VERDICTS[change.verdict][1])
    for warning in found.warnings:
        say(errors, f"warning: {warning}", "yellow")
    for missing in found.missing:
        say(out, f"missing from the new file: {missing}", "yellow")
    for wrong in found.wrong:
        say(out, f"WRONG DATA: {wrong}", "bold red")
    counts = Counter(change.verdict for change in found.changes)
    summary = (
        f"{'FAILED' if failed else 'passed'}: {_words.counted(counts['slower'], 'regression')} "
        f"past {found.threshold:g}% in {_words.counted(len(found.changes), 'measurement')}; "
        f"{counts['faster']} faster, {counts['noise']} inside the noise"
    )
    summary += f"; {len(found.missing)} series incomplete" if found.missing else ""
    summary += "; wrong data" if found.wrong else ""
    say(out, summary, "bold red" if failed else "bold green")


def _line(change: Change) -> str:
    old, new = (_words.duration(result.time_us or 0) for result in (change.old, change.new))
    low, high = (f"{bound - 1:+.0%}" for bound in change.interval)
    spread = "" if low == high else f"({low} to {high})"
    return (
        f"  {_words.size(change.old.bytes):>9}  {old:>9} -> {new:>9}  {change.ratio - 1:>+8.1%}  "
        f"{spread:<18}  {_VERDICTS[change.verdict][0]}"
    ).rstrip()
