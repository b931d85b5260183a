"""A container's structure: the order in which all ranks take its leaves, and their paths.

It is read from tokens, which list the container depth first: `LEAF`; None; or a container's type
and length, and then its items, each after its key if it has one.
"""

import enum
import functools
import hashlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from anycomm._outline import EMPTY, Entry

LEAF = ...
CACHED_STRUCTURES = 64


class Refusal(Exception):
    """Something in a container is wrong. `path` grows as this leaves each level."""

    def __init__(self, kind: type[Exception], reason: str, path: str = "") -> None:
        self.kind, self.reason, self.path = kind, reason, path

    def of(self, name: object) -> Exception:
        """The error for the argument of this name."""
        return self.kind(f"{name}{self.path} {self.reason}")


def step_to(kind: type, key: object) -> str:
    """How a program gets from a container of this type to an item."""
    fields = getattr(kind, "_fields", None) if issubclass(kind, tuple) else None
    return f".{fields[key]}" if fields else f"[{key!r:.200}]"


def _normal(key: object) -> tuple[int, Any]:
    """Equal for keys that are equal, in any process, and ordered whatever their types."""
    if isinstance(key, str):
        return 0, str.__str__(key)
    if isinstance(key, numbers.Integral):
        return 1, int(key)
    if isinstance(key, numbers.Real) and key == key:
        return 1, int(number) if (number := float(key)).is_integer() else number
    if isinstance(key, bytes):
        return 2, bytes(key)
    if isinstance(key, tuple):
        return 3, tuple(map(_normal, key))
    if isinstance(key, frozenset):
        return 4, tuple(sorted(map(_normal, key)))
    if isinstance(key, enum.Enum):
        return 5, f"{type(key).__qualname__}.{key.name}"
    if key is None:
        return 6, 0
    raise TypeError(type(key).__name__)


class Structure:
    """`order` gives each position's leaf, by its index in the container's own order."""

    def __init__(self, tokens: tuple[Any, ...]) -> None:
        self.type_name: str = getattr(tokens[0], "__name__", "")
        self.is_bare = tokens[0] is LEAF
        """It is an array by itself, and no container."""
        self._entries: list[Entry] = []
        self._leaf_entries: list[int] = []
        self.order = self._read(iter(tokens), "", "")
        self.paths = [self._entries[self._leaf_entries[index]][1] for index in self.order]
        listing = repr(sorted((place, text) for place, _, text in self._entries))
        self.signature = int.from_bytes(hashlib.blake2b(listing.encode(), digest_size=8).digest())

    def _read(self, tokens: Iterator[Any], place: str, path: str) -> list[int]:
        kind = next(tokens)
        if kind is LEAF:
            self._leaf_entries.append(len(self._entries))
            self._entries.append((place, path, "an array"))
            return [len(self._leaf_entries) - 1]
        length = 0 if kind is None else next(tokens)
        if not length:
            self._entries.append((place, path, "None" if kind is None else EMPTY))
            return []
        items, has_keys = [], issubclass(kind, Mapping)
        for index in range(length):
            key = next(tokens) if has_keys else index
            try:
                normal = _normal(key)
            except TypeError as error:
                reason = (
                    f"has a key of type {error}, which can't be matched between ranks; "
                    "use strings, numbers, enums or tuples of them"
                )
                raise Refusal(TypeError, reason, path) from None
            step = f"[{normal[1]!r}]" if normal[0] < 3 else f"[{normal!r}]"
            items.append((normal, self._read(tokens, place + step, path + step_to(kind, key))))
        return [index for _, indices in sorted(items) for index in indices]

    def outline(self, texts: list[str] | None = None) -> list[Entry]:
        """In the container's own order. `texts` says what the leaf at each position is."""
        entries = self._entries.copy()
        for index, text in zip(self.order, texts or (), strict=False):
            at = self._leaf_entries[index]
            entries[at] = (*entries[at][:2], text)
        return entries

    def place(self, position: int) -> str:
        return self._entries[self._leaf_entries[self.order[position]]][0]


structure_of = functools.lru_cache(CACHED_STRUCTURES)(Structure)
