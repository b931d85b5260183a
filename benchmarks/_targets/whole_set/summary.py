"""The lines that report on the whole set."""

from collections.abc import Iterator, Sequence

from _targets.jobs import Comparison
from _targets.lines import Line, mean_line, worst_line
from _targets.whole_set.points import AXES, OPTIONS, form_text
from anycomm.harness.bench._sizes import size_text


def label(pair: Comparison) -> str:
    size = size_text(pair.nbytes) if pair.nbytes else ""
    return f"{pair.op} {form_text(pair.op, pair.form)} {size}".strip()


def _groups(pairs: Sequence[Comparison]) -> Iterator[tuple[str, list[Comparison]]]:
    for op in AXES:
        yield f"op {op}", [pair for pair in pairs if pair.op == op]
    yield "form plain", [pair for pair in pairs if form_text(pair.op, pair.form) == "plain"]
    for option in OPTIONS:
        yield f"form {option}", [pair for pair in pairs if option in pair.form]
    for nbytes in sorted({pair.nbytes for pair in pairs}):
        size = size_text(nbytes) if nbytes else "none"
        yield f"size {size}", [pair for pair in pairs if pair.nbytes == nbytes]


def summary(
    pairs: Sequence[Comparison], mean: float, floor: float, partial: bool
) -> Iterator[Line]:
    """Each point, then the means by operation, form and size, then the two targets."""
    if not pairs:
        return
    points = [
        Line(label(pair), pair.speedup, "x as fast", (">=", floor), pair, detail=True)
        for pair in pairs
    ]
    yield from points
    for name, group in _groups(pairs):
        if group:
            yield mean_line(group, None)._replace(what=f"{name}, mean of {len(group)}")
    yield mean_line(pairs, (">=", mean))._replace(partial=partial, headline=True)
    yield worst_line(points)._replace(partial=partial)
