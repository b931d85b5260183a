"""Writes mpi4py's buffer calls in each variant.

plain       arrays are passed as they are
typed       a buffer and its datatype are prepared once
persistent  a typed call is prepared once, as a request
copy        a strided array is copied through a preallocated, typed buffer
datatype    a strided array is described by a committed vector type
"""

from types import EllipsisType
from typing import Any

import numpy as np

from _targets.whole_set.source import Fragment, Scope

Part = int | EllipsisType | None


class MpiCalls:
    """Collects the statements of one fragment."""

    def __init__(self, scope: Scope, variant: str, blocking: bool) -> None:
        self._scope, self._variant, self._blocking = scope, variant, blocking
        self._start: list[str] = []
        self._requests: list[str] = []
        self._finish: list[str] = []

    def source(self, array: np.ndarray | None) -> str:
        return self.buffer(array, read=..., written=None)

    def target(self, array: np.ndarray | None) -> str:
        return self.buffer(array, read=None, written=...)

    def buffer(self, array: np.ndarray | None, read: Part, written: Part) -> str:
        """The argument for an array of which MPI reads and writes these rows."""
        scope, mpi = self._scope, self._scope.mpi
        if array is None or self._variant == "plain":
            return scope.constant(array)
        if self._variant == "datatype":
            return scope.constant([mpi.buffer(array.base), self._row_type(array.shape[-1])])
        if self._variant == "copy":
            staged = np.ones(array.shape, array.dtype)
            if read is not None:
                self._start.append(self._copy(staged[read], array[read]))
            if written is not None:
                self._finish.append(self._copy(array[written], staged[written]))
            array = staged
        return scope.constant([mpi.buffer(array), mpi.FLOAT])

    def allocated(self, shape: str) -> tuple[str, str]:
        """The name of a new array, and the argument for it."""
        name = self._scope.variable()
        self.statement(f"{name} = empty({shape}, float32)")
        return name, name if self._variant == "plain" else f"[{name}, FLOAT]"

    def statement(self, line: str) -> None:
        self._start.append(line)

    def call(self, method: str, *arguments: object) -> None:
        """`method` is the blocking one's name."""
        scope, listed = self._scope, ", ".join(map(str, arguments))
        if self._variant == "persistent":
            made = scope.function([f"return world.{method}_init({listed})"])()
            request = scope.constant(scope.owned(made))
            self._start += [f"{request}.Start()", f"{request}.Wait()"]
        elif self._blocking:
            self._start.append(f"world.{method}({listed})")
        else:
            self._requests.append(request := scope.variable())
            self._start.append(f"{request} = world.I{method.lower()}({listed})")

    def fragment(self, result: str = "None") -> Fragment:
        return Fragment(self._start, result, self._requests, self._finish)

    def _copy(self, target: np.ndarray, source: np.ndarray) -> str:
        return f"{self._scope.constant(target)}[...] = {self._scope.constant(source)}"

    def _row_type(self, count: int) -> Any:
        vector = self._scope.owned(self._scope.mpi.FLOAT.Create_vector(count, 1, 2))
        return self._scope.owned(vector.Create_resized(0, 8 * count).Commit())
