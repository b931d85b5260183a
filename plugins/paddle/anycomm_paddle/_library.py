"""Imports Paddle, and undoes what that does to a program that didn't ask for it."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping

__all__ = ["core", "environment", "paddle"]


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables (None unsets one) for the block, then put them back."""

    def apply(changes: Mapping[str, str | None]) -> None:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    on_terminate = signal.getsignal(signal.SIGTERM)
    warnings.filterwarnings("ignore", "No ccache found", module=r"paddle\.")
    with environment(
        {key: os.environ.get(key) for key in ("OMP_NUM_THREADS", "CUSTOM_DEVICE_ROOT")}
    ):
        yield
    # Paddle replaces the program's handler with one that prints a crash report.
    if on_terminate is not None:
        with contextlib.suppress(ValueError):  # only the main thread may set one
            signal.signal(signal.SIGTERM, on_terminate)


with contextlib.nullcontext() if "paddle" in sys.modules else _contained():
    import paddle
    from paddle.base import core
