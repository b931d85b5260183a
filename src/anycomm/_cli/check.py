"""`anycomm check`."""

import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from anycomm._cli.common import UsageError, choose_backends
from anycomm._launch.detect import detect

if TYPE_CHECKING:
    from anycomm.harness.conformance._catalog import Case
    from anycomm.harness.conformance._results import Record
    from anycomm.harness.conformance._runner import Runner


def check(
    n: Annotated[
        int | None, Option("-n", help="Start this many ranks. Default: the launcher's, else 2.")
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="A,B", help="Default: all that are available.")
    ] = None,
    device: Annotated[str | None, Option(help="Where arrays live: cpu, cuda or kind:N.")] = None,
    array: Annotated[
        str | None, Option(metavar="A,B", help="Array frameworks. Default: all that are installed.")
    ] = None,
    keywords: Annotated[
        list[str] | None,
        Option("-k", metavar="TEXT", help="Only this case id, glob or part of an id. Repeatable."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(metavar="PATTERN=REASON", help="Skip these cases, saying why. Repeatable."),
    ] = None,
    huge: Annotated[
        bool, Option("--huge", help="Add the cases over 2 GiB, which need 10 GiB of memory.")
    ] = False,
    list_cases: Annotated[
        bool, Option("--list", help="List the cases with their rules, and run none.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="Seeds the data and the random programs.")] = 0,
    timeout: Annotated[float, Option(help="Seconds after which a call counts as hung.")] = 30.0,
    max_failures: Annotated[
        int | None, Option(min=1, help="Leave a backend after this many failures.")
    ] = None,
    plugin: Annotated[
        list[str] | None,
        Option(metavar="MODULE", help="Load a plugin that isn't installed. Repeatable."),
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write them as JUnit XML.")] = None,
) -> None:
    """Check that backends give the right answer to every call."""
    from anycomm.harness.conformance import _results, _runner

    launch = detect(timeout=None)  # MPI can be started once, and that is for the workers to do
    joined = launch.size > 1 or (launch.launcher != "none" and n in (None, 1))
    if n is not None and n < 1:
        raise UsageError(f"-n must be at least 1, not {n}")
    if joined and n not in (None, launch.size):
        raise UsageError(f"-n is {n}, but the launcher started {launch.size} ranks; leave -n out")
    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout takes a finite number of seconds above 0, not {timeout:g}")
    _load(plugin or [])
    backends = choose_backends(backend, device)
    settings = _runner.Settings(
        ranks=launch.size if joined else n or 2,
        joined=joined,
        device=device,
        arrays=_frameworks(array),
        seed=seed,
        timeout=timeout,
        plugins=tuple(plugin or ()),
        skips=tuple(map(_skip, skip or ())),
        max_failures=max_failures,
        named=backend is not None,
    )
    runner = _runner.Runner(backends, settings)
    cases = _select(runner, keywords or [], huge)
    if list_cases:
        for case in cases if launch.rank == 0 else ():
            print(f"{case.id:<38} {case.rule.text}")
        return
    if launch.rank != 0:
        raise typer.Exit(_runner.run_nonzero_rank())
    for path in filter(None, (json, junit)):
        _check_writable(path)
    names = [info.name for info in backends]
    plan = [(name, case.id) for name in names for case in cases]
    record = _results.Record(plan, dataclasses.asdict(settings), settings.rerun, json, junit)
    record.save()
    with runner:
        _run(runner, names, cases, record)
    counts = _results.tally(record.results)
    raise typer.Exit(0 if counts["passed"] and not counts["failed"] else 1)


def _run(runner: "Runner", backends: list[str], cases: "list[Case]", record: "Record") -> None:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    from anycomm.harness.conformance import _render

    console = Console(highlight=False)
    # A launcher's pseudo-terminal looks like a terminal even when the output goes to a file.
    quiet = runner.settings.joined or not console.is_terminal
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=quiet) as progress:
        task = progress.add_task("", total=len(backends) * len(cases))
        try:
            for name in backends:
                progress.update(task, description=name)
                results = runner.results(name, cases)
                for case in cases:
                    if not runner.reason_to_skip(name, case):
                        record.save()
                    record.add(result := next(results))
                    progress.advance(task)
                    if result.status == "failed":
                        _render.failure(console, result, case.rule.text)
        finally:
            record.save(final=True)
    _render.summary(console, record.results, runner.settings.ranks)


def _load(modules: list[str]) -> None:
    from anycomm.harness.conformance._plugins import load_plugins

    for name in modules:
        try:
            load_plugins([name])
        except Exception as error:
            raise UsageError(f"--plugin {name}: {type(error).__name__}: {error}") from None


def _frameworks(option: str | None) -> tuple[str, ...]:
    from anycomm.plugin._registry import registry

    names = tuple(dict.fromkeys(filter(None, map(str.strip, (option or "").split(",")))))
    known = dict.fromkeys(["numpy", *(entry.name for entry in registry().arrays if entry.info)])
    for name in names:
        if name not in known:
            raise UsageError(f"--array takes {', '.join(known)}, not {name!r}")
    return names


def _skip(option: str) -> tuple[str, str]:
    pattern, _, reason = (part.strip() for part in option.partition("="))
    if not (pattern and reason):
        raise UsageError(f"a skip needs a reason: write --skip '{pattern or 'PATTERN'}=why'")
    return pattern, reason


def _select(runner: "Runner", keywords: list[str], huge: bool) -> "list[Case]":
    from anycomm.harness.conformance._catalog import matching

    everything = runner.cases
    cases = runner.applicable(huge=huge)
    for pattern, _ in runner.settings.skips:
        if not matching(pattern, everything):
            raise UsageError(f"--skip {pattern!r} matches no case; `anycomm check --list` has them")
    for keyword in keywords:
        if not matching(keyword, cases):
            fix = "`anycomm check --list` has them"
            if others := matching(keyword, everything):
                fix = "add --huge" if others[0].id.startswith("huge.") else "add --device"
            raise UsageError(f"-k {keyword!r} matches no case; {fix}")
    chosen = {case.id for keyword in keywords for case in matching(keyword, cases)}
    return [case for case in cases if case.id in chosen or not keywords]


def _check_writable(path: Path) -> None:
    """Fail now, and not after the run, if the results can't be written."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"can't write {path}; name a file in a folder that exists and is writable")
