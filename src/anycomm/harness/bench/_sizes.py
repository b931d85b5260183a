"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_MAX_SIZES = 10_000


def parse_size(size: int | str, option: str) -> int:
    """`8`, `64K`, `1.5MiB`: every unit is a power of 1024."""
    found = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", str(size).strip(), re.I)
    if found:
        value = Fraction(found[1]) * 1024 ** "BKMGT".index((found[2] or "B").upper())
        if 1 <= value < 2**62:
            return int(value)
    raise ValueError(f"{option} takes a size of 1 byte or more, such as 8, 64K or 1G; got {size!r}")


def size_text(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.4g} {_UNITS[power]}"


def sweep(first: int, last: int, factor: float, step: int | None) -> tuple[int, ...]:
    sizes, size = [], first
    while size <= last:
        sizes.append(size)
        size = size + step if step else max(size + 1, int(size * factor))
        if len(sizes) > _MAX_SIZES:
            raise ValueError(f"that is over {_MAX_SIZES} sizes; raise the step or the factor")
    return tuple(sizes)
