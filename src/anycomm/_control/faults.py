"""What went wrong in a job, in a form that travels between ranks, and the words for its ranks.

An error's text fits a screen of 24 rows and 100 columns at any scale, so each part has a bound.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K")
E = TypeVar("E", bound=Exception)

_COLUMNS = 100
_RANKS_WIDTH = 40  # the characters of a list of ranks
_HOSTS_WIDTH = 240
_LIST_ROWS = 11

HUB = "the hub, anycomm's own process"


class Fault(NamedTuple):
    kind: str
    """mismatch, timeout, lost, remote, backend, unavailable or closed."""
    ranks: list[int]
    """The ranks at fault, numbered here and in `text` as `init` or `adopt` did. If there are none,
    the hub is at fault, which concerns every communicator. The likeliest cause comes first."""
    text: str
    unsettled: bool = False
    """Calls that already returned may be wrong, so `close` raises this if no call has."""


def _runs(ordered: list[int]) -> list[range]:
    """Three or more consecutive ranks make one run, and any other rank is a run of its own."""
    starts = [at for at, rank in enumerate(ordered) if not at or ordered[at - 1] != rank - 1]
    runs = []
    for start, end in zip(starts, [*starts[1:], len(ordered)], strict=False):
        run = range(ordered[start], ordered[end - 1] + 1)
        runs += [run] if len(run) > 2 else [range(rank, rank + 1) for rank in run]
    return runs


def _span(run: range) -> str:
    return f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])


def spans(ranks: Iterable[int]) -> str:
    """`1,4-6` for 1, 4, 5 and 6. It leaves none out."""
    return ",".join(map(_span, _runs(sorted(ranks))))


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0, 2-5`; of many, `ranks 0, 8, ..., 4088` or `ranks 1, 7 and 90 more`."""
    ordered = sorted(ranks)
    parts: list[str] = []
    left = len(ordered)
    for run in _runs(ordered):
        if len(", ".join([*parts, _span(run)])) > _RANKS_WIDTH:
            first, second, last = ordered[0], ordered[1], ordered[-1]
            if first < second and ordered == list(range(first, last + 1, second - first)):
                return f"ranks {first}, {second}, ..., {last}"
            return f"ranks {', '.join(parts)} and {left} more"
        parts.append(_span(run))
        left -= len(run)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def alike(values: Mapping[int, K]) -> dict[K, list[int]]:
    """The ranks that have each value, in the order in which the values first come."""
    ranks: dict[K, list[int]] = {}
    for rank, value in values.items():
        ranks.setdefault(value, []).append(rank)
    return ranks


def list_ranks(entries: Iterable[tuple[str, list[int]]], total: int) -> list[str]:
    """A line for each text, headed by its ranks, which are `total` in all. It takes entries only
    while they fit, so give the most telling first. The lines are in rank order."""
    lines: dict[int, str] = {}
    rows = 0
    for text, ranks in entries:
        line = f"{name_ranks(ranks)} {text}"
        rows += 1 + (len(line) + 1) // _COLUMNS
        if lines and rows > _LIST_ROWS:
            break
        lines[min(ranks)] = line
        total -= len(ranks)
    rest = [f"and {_count(total, 'more rank')}"] if total else []
    return [*(line for _, line in sorted(lines.items())), *rest]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def with_hosts(error: E, ranks: Iterable[int], hosts: Mapping[int, str]) -> E:
    """The same error, which now ends with the hosts of these ranks, unless there is only one host.

    `hosts` has a key for each rank whose host is known. A key begins with the host's name and "/".
    """
    names = {rank: hosts[rank].partition("/")[0] for rank in ranks if rank in hosts}
    if not names or len(set(hosts.values())) == 1:
        return error
    parts: list[str] = []
    places = alike(names)
    for name, there in places.items():
        part = f"{name_ranks(there)} on {name if name.isprintable() else ascii(name)}"
        if parts and len("; ".join([*parts, part])) > _HOSTS_WIDTH:
            rest = list(places.values())[len(parts) :]
            more = _count(sum(map(len, rest)), "more rank")
            parts.append(f"and {more} on {_count(len(rest), 'other host')}")
            break
        parts.append(part)
    line = f"\n  hosts: {'; '.join(parts)}"
    if not str(error).endswith(line):
        error.args = (f"{error}{line}",)
    return error
