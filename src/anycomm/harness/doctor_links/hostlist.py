"""Slurm's notation for many hosts, as in `gpu[07-09,12],cpu1`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable


def expand(hostlist: str) -> list[str]:
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([\d,-]+)\]", entry)
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]


def compress(names: Iterable[str]) -> str:
    numbered: dict[tuple[str, int], list[int]] = defaultdict(list)
    for name in names:
        prefix = name.rstrip("0123456789")
        numbered[prefix, len(name) - len(prefix)].append(int(name[len(prefix) :] or 0))
    entries = []
    for (prefix, width), numbers in numbered.items():
        runs = []
        for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]):
            first, *rest = (str(number).zfill(width) for _, number in run)
            runs.append(f"{first}-{rest[-1]}" if rest else first)
        suffix = f"[{','.join(runs)}]" if len(numbers) > 1 else runs[0] if width else ""
        entries.append(prefix + suffix)
    return ",".join(entries)
