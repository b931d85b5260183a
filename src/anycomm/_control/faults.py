"""What went wrong in a job, in a form that travels between ranks."""

from collections.abc import Iterable
from typing import NamedTuple

HUB = "the hub, anycomm's own process on rank 0's host"


class Fault(NamedTuple):
    kind: str
    """mismatch, timeout, lost, remote, backend, unavailable or closed."""
    ranks: list[int]
    """The ranks at fault, numbered here and in `text` as `init` or `adopt` did. If there are none,
    the hub is at fault, which concerns every communicator."""
    text: str
    unsettled: bool = False
    """Calls that already returned may be wrong, so `close` raises this if no call has."""


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0, 2-5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def spans(ranks: Iterable[int]) -> str:
    """`1,4-6` for 1, 4, 5 and 6."""
    return name_ranks(ranks).partition(" ")[2].replace(" ", "")
