"""What the readers of nccl-tests' and OSU's text share."""

import math
from dataclasses import dataclass, field

from anycomm.harness.results import Run

NCCL_TESTS = "nccl-tests"
OSU = "osu"

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"

_LARGEST = 2.0**62


@dataclass(frozen=True)
class Hints:
    """The user's values for what a log leaves out. A value in the log takes precedence."""

    op: str | None = None
    ranks: int | None = None


@dataclass
class Table:
    """One run found in a log."""

    line: int
    run: Run
    warnings: list[str] = field(default_factory=list)


def parse_number(token: str) -> float | None:
    """A printed number; None for `N/A`, `inf` and the like."""
    try:
        value = float(token)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < _LARGEST else None


def lines_named(numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:5]))
    more = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {shown}{more}"
