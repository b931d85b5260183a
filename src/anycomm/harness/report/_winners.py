"""Which contender is fastest at which sizes."""

from dataclasses import dataclass
from itertools import groupby

from anycomm.harness.report import _words
from anycomm.harness.report._series import Contest, beats


@dataclass(frozen=True)
class Stretch:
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
        first, last = (_words.size(self.sizes[end]) for end in (0, -1))
        return first if len(self.sizes) == 1 else f"{first} to {last}"

    @property
    def who(self) -> str:
        return " = ".join(self.leaders) or "nobody"

    @property
    def how(self) -> str:
        if self.margins:
            least, most = _words.factor(min(self.margins)), _words.factor(max(self.margins))
            return f"{most if least == most else f'{least[:-1]} to {most}'} as fast"
        if not self.leaders:
            return "wrong data"
        return "tie" if self.contested else "no rival"

    def __str__(self) -> str:
        where = "" if self.sizes == (0,) else f"{self.span}: "
        return f"{where}{self.who} ({self.how})"


def stretches(contest: Contest) -> list[Stretch]:
    found = []
    singles = (_at(contest, size) for size in contest.sizes)
    for (leaders, contested), group in groupby(singles, lambda s: (s.leaders, s.contested)):
        alike = list(group)
        sizes = tuple(single.sizes[0] for single in alike)
        margins = tuple(margin for single in alike for margin in single.margins)
        found.append(Stretch(sizes, leaders, contested, margins))
    return found


def _at(contest: Contest, size: int) -> Stretch:
    # Wrong answers win nothing, however fast.
    field = [c for c in contest.curves if size in c.points and not c.points[size].wrong]
    if len(field) < 2:
        return Stretch((size,), tuple(curve.label for curve in field), False, ())
    best = min(field, key=lambda curve: curve.points[size].time_us or 0)
    margins = [
        None
        if curve is best
        else beats(best.points[size], curve.points[size], same_run=curve.run == best.run)
        for curve in field
    ]
    leaders = tuple(c.label for c, margin in zip(field, margins, strict=True) if margin is None)
    lead = (min(margin for margin in margins if margin),) if len(leaders) == 1 else ()
    return Stretch((size,), leaders, True, lead)
