"""Reads the `anycomm` entry points of the installed distributions.

importlib.metadata takes longer to import and run than all the rest of `init`, so it is kept for
paths that are not plain folders.
"""

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple


class EntryPoint(NamedTuple):
    distribution: str
    name: str
    target: str

    def load(self) -> object:
        from pkgutil import resolve_name

        return resolve_name(self.target.partition("[")[0].strip())


def _read(folder: str, name: str) -> list[str]:
    try:
        with open(os.path.join(folder, name), encoding="utf-8-sig", errors="replace") as file:
            return [line.strip() for line in file]
    except OSError:
        return []


def _declared(folder: str, fallback: str) -> Iterator[EntryPoint]:
    lines = _read(folder, "entry_points.txt")
    if "[anycomm]" not in lines:
        return
    fields = _read(folder, "METADATA") or _read(folder, "PKG-INFO")
    distribution = next((line[5:].strip() for line in fields if line.startswith("Name:")), fallback)
    for line in lines[lines.index("[anycomm]") + 1 :]:
        if line.startswith("["):
            return
        name, equals, target = line.partition("=")
        if equals and not line.startswith("#"):
            yield EntryPoint(distribution, name.strip(), target.strip())


def installed() -> Iterator[EntryPoint]:
    """Of a distribution that is on the path twice, only the first counts."""
    if any(os.path.isfile(place) for place in sys.path):
        from importlib import metadata

        for point in metadata.entry_points(group="anycomm"):
            yield EntryPoint(point.dist.name if point.dist else "unknown", point.name, point.value)
        return
    seen = set()
    for place in sys.path:
        try:
            names = sorted(os.listdir(place or "."))
        except OSError:
            continue
        for name in names:
            stem, _, kind = name.rpartition(".")
            key = stem.partition("-")[0].lower().replace(".", "_")
            if kind in ("dist-info", "egg-info") and key not in seen:
                seen.add(key)
                yield from _declared(os.path.join(place, name), key)
