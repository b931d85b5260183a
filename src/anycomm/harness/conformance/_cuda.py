"""CUDA graphs and waits through the driver's own API, which works under any framework."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_ulonglong, c_void_p
from functools import cache
from typing import Self

_GLOBAL_MODE = 0  # the strictest: an unsafe call on any thread spoils the capture


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(status, byref(text))
        raise RuntimeError(f"{name} failed with {(text.value or b'status').decode()} ({status})")


def synchronize_with_the_gil() -> None:
    """Wait for the device as some frameworks do, so that no Python thread can run meanwhile."""
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()


class Graph:
    """A graph that is captured on `stream` and replayed there. Use it in a `with` block."""

    def __init__(self, stream: int) -> None:
        self._stream, self._graph, self._executable = c_void_p(stream), c_void_p(), c_void_p()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executable:
            _driver().cuGraphExecDestroy(self._executable)
        if self._graph:
            _driver().cuGraphDestroy(self._graph)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        call("cuStreamBeginCapture_v2", self._stream, _GLOBAL_MODE)
        try:
            yield
        except BaseException:
            _driver().cuStreamEndCapture(self._stream, byref(self._graph))
            raise
        call("cuStreamEndCapture", self._stream, byref(self._graph))

    def replay(self) -> None:
        if not self._executable:
            call(
                "cuGraphInstantiateWithFlags", byref(self._executable), self._graph, c_ulonglong(0)
            )
        call("cuGraphLaunch", self._executable, self._stream)
