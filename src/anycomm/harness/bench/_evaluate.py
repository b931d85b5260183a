"""Evaluates results: the fastest contender at each size, and whether a run passes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anycomm.harness.bench._sizes import size_text
from anycomm.harness.results import Result, Run, series

UNITS = {"GBps": ("GB/s", 1), "Gbps": ("Gb/s", 8)}
"""Each unit of bandwidth's label, and its multiple of GB/s."""


class Ranking(NamedTuple):
    leaders: list[Result]
    """The fastest, and those that tie with it."""
    margin: float | None
    """How many times as fast as the runner-up the leader is; None in a tie."""


def ranking(rivals: Sequence[Result]) -> Ranking:
    """Rank one run's results at one size, leaving out those with wrong data."""
    timed = sorted((r for r in rivals if r.time_us and not r.wrong), key=lambda r: r.time_us or 0)
    if len(timed) < 2:
        return Ranking([], None)
    ratios = [rival.over(timed[0], same_run=True) for rival in timed[1:]]
    level = [r for r, ratio in zip(timed[1:], ratios, strict=True) if ratio.tie or ratio.value < 1]
    return Ranking([timed[0], *level], None if level else min(ratio.value for ratio in ratios))


def subject(result: Result) -> str:
    return f"{result.key.contender}: {result.key.title}"


def failures(run: Run, min_busbw: float | None, unit: str) -> Iterator[str]:
    """Why the run doesn't pass. `min_busbw` is in `unit`, and applies to each series' peak."""
    if all(result.skipped for result in run.results) and not run.stopped:
        yield "nothing was measured"
    label, multiple = UNITS[unit]
    for points in series(run.results).values():
        for whose, bad in (
            ("", [(p.bytes, p.wrong) for p in points if p.wrong]),
            (" from the library", [(p.bytes, b.wrong) for p in points if (b := p.baseline)]),
        ):
            if bad := [(size, wrong) for size, wrong in bad if wrong]:
                more = f", and some at {len(bad) - 1} more sizes" if bad[1:] else ""
                where = f"at {size_text(bad[0][0])}{more}"
                yield f"{subject(points[0])}: {bad[0][1]} wrong elements{whose} {where}"
        peak = max((point.busbw or 0) * multiple for point in points)
        if min_busbw is not None and points[-1].bytes and peak < min_busbw:
            yield (
                f"{subject(points[0])}: its best busbw is {peak:.4g} {label}, "
                f"under the required {min_busbw:g}"
            )


def warnings(results: Sequence[Result]) -> Iterator[str]:
    """One line for each series that skipped sizes."""
    for points in series(results).values():
        if skipped := [point for point in points if point.skipped]:
            more = f" and {len(skipped) - 1} more sizes" if skipped[1:] else ""
            first = skipped[0]
            yield f"{subject(first)}: skipped {size_text(first.bytes)}{more}: {first.skipped}"
