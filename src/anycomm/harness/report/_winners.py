"""Which contender is fastest at which sizes."""

from dataclasses import dataclass
from itertools import groupby

from anycomm.harness.report import _format
from anycomm.harness.report._series import CurveGroup, beats


@dataclass(frozen=True)
class SizeRange:
    """Neighbouring sizes with the same outcome."""

    sizes: tuple[int, ...]
    leaders: tuple[str, ...]
    """One winner, several in a tie, or none if every contender's data was wrong."""
    contested: bool
    margins: tuple[float, ...]
    """At each size, how many times as fast as the runner-up a lone winner is."""

    @property
    def won(self) -> bool:
        return bool(self.margins)

    @property
    def span(self) -> str:
        first, last = (_format.size(self.sizes[end]) for end in (0, -1))
        return first if len(self.sizes) == 1 else f"{first} to {last}"

    @property
    def who(self) -> str:
        return " = ".join(self.leaders) or "nobody"

    @property
    def how(self) -> str:
        if self.margins:
            least, most = _format.factor(min(self.margins)), _format.factor(max(self.margins))
            return f"{most if least == most else f'{least[:-1]} to {most}'} as fast"
        if not self.leaders:
            return "wrong data"
        return "tie" if self.contested else "no rival"

    def __str__(self) -> str:
        where = "" if self.sizes == (0,) else f"{self.span}: "
        return f"{where}{self.who} ({self.how})"


def size_ranges(group: CurveGroup) -> list[SizeRange]:
    found = []
    singles = (_at(group, size) for size in group.sizes)
    for (leaders, contested), neighbours in groupby(singles, lambda s: (s.leaders, s.contested)):
        alike = list(neighbours)
        sizes = tuple(single.sizes[0] for single in alike)
        margins = tuple(margin for single in alike for margin in single.margins)
        found.append(SizeRange(sizes, leaders, contested, margins))
    return found


def _at(group: CurveGroup, size: int) -> SizeRange:
    # Wrong answers win nothing, however fast.
    valid = [c for c in group.curves if size in c.points and not c.points[size].wrong]
    if len(valid) < 2:
        return SizeRange((size,), tuple(curve.label for curve in valid), False, ())
    best = min(valid, key=lambda curve: curve.points[size].time_us or 0)
    margins = [
        None
        if curve is best
        else beats(best.points[size], curve.points[size], same_run=curve.run == best.run)
        for curve in valid
    ]
    leaders = tuple(c.label for c, margin in zip(valid, margins, strict=True) if margin is None)
    lead = (min(margin for margin in margins if margin),) if len(leaders) == 1 else ()
    return SizeRange((size,), leaders, True, lead)
