"""The calls on objects, against mpi4py's pickle calls and its pkl5 module."""

from typing import Any

import numpy as np

from _targets.whole_set.case import NUMPY, RANKS, Case
from _targets.whole_set.source import Fragment

_MPI_METHODS = {
    "broadcast_object": "bcast",
    "all_gather_object": "allgather",
    "gather_object": "gather",
    "scatter_object": "scatter",
    "send_object": "send",
    "recv_object": "recv",
}


def _equal(got: Any, wanted: Any) -> bool:
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, dict):
        return got.keys() == wanted.keys() and all(_equal(got[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(_equal, got, wanted))
    if isinstance(wanted, np.ndarray):
        return got.dtype == wanted.dtype and np.array_equal(got, wanted)
    return bool(got == wanted)


class Objects(Case):
    """A collective, or one message from the root."""

    def prepare(self) -> None:
        op, root, is_root = self.point.op, self.root, self.rank == self.root
        every = [self._object(rank) for rank in range(RANKS)]
        mine = every[self.rank]
        self.method, self.arguments, self.wanted = {
            "broadcast_object": (op, [mine if is_root else None, root], every[root]),
            "all_gather_object": (op, [mine], every),
            "gather_object": (op, [mine, root], every if is_root else None),
            "scatter_object": (op, [every if is_root else None, root], mine),
        }.get(
            op,
            ("send_object", [mine, self.peer], None)
            if is_root
            else ("recv_object", [root], every[root]),
        )

    def _object(self, rank: int) -> dict[str, Any]:
        small = {"rank": rank, "step": 1200 + self.index, "loss": 0.25, "split": "validation"}
        if "dict" in self.point.form:
            return small
        count = self.count(2 * RANKS if self.point.op == "scatter_object" else 2)
        return small | {"arrays": [NUMPY.of(tile, count) for tile in self.tiles(count)[rank]]}

    def variants(self) -> list[str]:
        return ["pickle", "pkl5"]

    def ours(self) -> Fragment:
        arguments = [self.scope.constant(argument) for argument in self.arguments]
        if "out" in self.point.form:
            arguments.append(f"out=[{', '.join(['None'] * RANKS)}]")
        return self.our_call(self.method, *arguments)

    def theirs(self, variant: str) -> Fragment:
        from mpi4py.util import pkl5

        scope, result = self.scope, self.scope.variable()
        world = scope.constant(pkl5.Intracomm(scope.world)) if variant == "pkl5" else "world"
        arguments = [None] * (self.method == "recv_object") + self.arguments
        call = f"{_MPI_METHODS[self.method]}({', '.join(map(scope.constant, arguments))})"
        return Fragment([f"{result} = {world}.{call}"], result)

    def is_right(self, result: Any) -> bool:
        return _equal(result, self.wanted)
