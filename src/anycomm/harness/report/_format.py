"""Formats numbers, sizes and times for people to read."""

import math
import re

TIMES = "\N{MULTIPLICATION SIGN}"


def number(value: float) -> str:
    """Three significant digits, or all the whole ones, and no exponent."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    return f"{value:.{min(9, max(0, 2 - math.floor(math.log10(abs(value)))))}f}"


def size(count: float) -> str:
    power = min(4, int(math.log2(max(count, 1))) // 10)
    scaled = count / 1024**power
    digits = f"{scaled:.0f}" if scaled == int(scaled) else number(scaled)
    return f"{digits} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= scale:
            return f"{number(microseconds / scale)} {unit}"
    return f"{number(microseconds)} µs"


def factor(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 1.1 else 2}f}{TIMES}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Text from a file, without what a terminal would obey or UTF-8 can't hold."""
    return re.sub("[\0-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
