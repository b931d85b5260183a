"""Builds the Python source of a step, so that each side runs just what a user would write."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Fragment(NamedTuple):
    """One call's statements, in the parts that overlapping calls interleave."""

    start: Sequence[str]
    result: str = "None"
    requests: Sequence[str] = ()
    """MPI requests that must be complete before `finish`."""
    finish: Sequence[str] = ()


def overlapped(fragments: Sequence[Fragment]) -> list[str]:
    """Start all, wait for all, finish all."""
    requests = [name for fragment in fragments for name in fragment.requests]
    if len(requests) > 1:
        wait = [f"Waitall([{', '.join(requests)}])"]
    else:
        wait = [f"{name}.Wait()" for name in requests]
    return [
        *(line for fragment in fragments for line in fragment.start),
        *wait,
        *(line for fragment in fragments for line in fragment.finish),
    ]


class Scope(contextlib.ExitStack):
    """The names that the source may use. Leaving it frees the MPI objects made for it.

    In the source, `comm` is anycomm's communicator and `world` is mpi4py's.
    """

    def __init__(self, comm: Any, world: Any) -> None:
        from mpi4py import MPI

        super().__init__()
        self.mpi, self.world, self.rank, self.peer = MPI, world, comm.rank, 1 - comm.rank
        self._numbers = itertools.count()
        self._names = {
            "comm": comm,
            "world": world,
            "empty": np.empty,
            "float32": np.dtype(np.float32),
            "Waitall": MPI.Request.Waitall,
            **{name: getattr(MPI, name) for name in ("FLOAT", "IN_PLACE", "SUM")},
        }

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: object) -> str:
        if value is None:
            return "None"
        name = self.variable()
        self._names[name] = value
        return name

    def owned(self, handle: Any) -> Any:
        self.callback(handle.Free)
        return handle

    def function(self, lines: Sequence[str]) -> Callable[[], Any]:
        defined: dict[str, Any] = {}
        source = "\n    ".join(["def step():", *lines])
        exec(compile(source, "<benchmark step>", "exec"), self._names, defined)
        return defined["step"]
