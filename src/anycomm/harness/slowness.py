"""When a link counts as slow, for the benchmark's matrix and for `doctor --links` alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SLOW_FACTOR = 1.75
WAKING_US = 1000.0
"""A sleeping rank can take this long to wake."""


def typical(times: NDArray[Any]) -> float:
    """Lower than the median, because one bad rank out of three is on two thirds of the links."""
    return float(np.sort(times, axis=None)[(times.size - 1) // 3])


def slow_above(usual: float, margin: float = 0.0) -> float:
    """A link is slow if even its quick samples take longer than this."""
    return max(usual * SLOW_FACTOR, usual + margin)
