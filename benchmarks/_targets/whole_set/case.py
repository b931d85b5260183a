"""One call with its data: the source for each side, and the check of its result."""

from typing import Any

import numpy as np

from _targets.whole_set.points import Point
from _targets.whole_set.source import Fragment, Scope
from anycomm._device import CPU
from anycomm.harness.bench._data import Arrays, tiles

RANKS = 2
NUMPY = Arrays("numpy", CPU)


class Case:
    """A step holds one case or several, each with its own `index` and so its own values."""

    def __init__(self, scope: Scope, point: Point, root: int, index: int) -> None:
        self.scope, self.point, self.root, self.index = scope, point, root, index
        self.rank, self.peer = scope.rank, scope.peer
        self.blocking = point.form[0] in ("blocking", "pending")
        self.strided = "strided" in point.form
        self.prepare()

    def prepare(self) -> None:
        """Make the data."""

    def variants(self) -> list[str]:
        """The ways to make the call with mpi4py."""
        return ["copy", "datatype"] if self.strided else ["plain", "typed"]

    def ours(self) -> Fragment:
        raise NotImplementedError

    def theirs(self, variant: str) -> Fragment:
        raise NotImplementedError

    def reset(self) -> None:
        """Restore the inputs and spoil the outputs."""

    def is_right(self, result: Any) -> bool:
        return result is None

    def count(self, rows: int = 1) -> int:
        """The elements in each row of an input that has this many."""
        return max(1, self.point.nbytes // 4 // rows)

    def tiles(self, count: int) -> np.ndarray:
        """`[rank, row]` is the pattern that this row of this rank's input repeats."""
        return tiles("float32", "sum", RANKS, count, seed=RANKS * RANKS * self.index)

    def array(self, tile: np.ndarray, count: int) -> np.ndarray:
        """A new array in the form's layout that repeats `tile`."""
        if not self.strided:
            return NUMPY.of(tile, count)
        column = np.zeros((*tile.shape[:-1], 2 * count), np.float32)[..., ::2]
        NUMPY.fill(column, tile)
        return column

    def our_call(self, method: str, *arguments: str) -> Fragment:
        result, work = self.scope.variable(), self.scope.variable()
        if self.blocking:
            return Fragment([f"{result} = comm.{method}({', '.join(arguments)})"], result)
        call = f"comm.{method}({', '.join([*arguments, 'async_op=True'])})"
        return Fragment([f"{work} = {call}"], result, finish=[f"{result} = {work}.wait()"])


def holds(array: Any, tile: np.ndarray, count: int) -> bool:
    return isinstance(array, np.ndarray) and not NUMPY.wrong(array, tile, count)
