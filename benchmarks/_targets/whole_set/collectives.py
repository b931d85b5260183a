"""The collectives on arrays of one shape, and those with no data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from _targets.whole_set.case import NUMPY, RANKS, Case, holds
from _targets.whole_set.mpi_calls import MpiCalls
from _targets.whole_set.source import Fragment
from anycomm.harness.bench._data import poisoned


class Rule(NamedTuple):
    mpi_method: str
    result: Callable[[np.ndarray, int, int], np.ndarray]
    """From every rank's input, this rank and the root."""
    row_for_each_rank: bool = False
    """The input has one."""
    reduces: bool = False
    root_only: str | None = None
    """Which of "input" and "result" only the root has, if there is a root."""


RULES = {
    "all_gather": Rule("Allgather", lambda xs, rank, root: xs),
    "gather": Rule("Gather", lambda xs, rank, root: xs, root_only="result"),
    "scatter": Rule("Scatter", lambda xs, rank, root: xs[root, rank], True, root_only="input"),
    "all_to_all": Rule("Alltoall", lambda xs, rank, root: xs[:, rank], True),
    "all_reduce": Rule("Allreduce", lambda xs, rank, root: xs.sum(0), reduces=True),
    "reduce": Rule("Reduce", lambda xs, rank, root: xs.sum(0), reduces=True, root_only="result"),
    "reduce_scatter": Rule(
        "Reduce_scatter_block", lambda xs, rank, root: xs.sum(0)[rank], True, reduces=True
    ),
}


class Collective(Case):
    """One of `RULES`."""

    def prepare(self) -> None:
        op, form = self.point.op, self.point.form
        self.rule = rule = RULES[op]
        self.length = self.count(RANKS if rule.row_for_each_rank else 1)
        inputs = self.tiles(self.length)
        inputs = inputs if rule.row_for_each_rank else inputs[:, 0]
        lacks = rule.root_only if self.rank != self.root else None
        self.given = inputs[self.rank]
        self.wanted = None if lacks == "result" else rule.result(inputs, self.rank, self.root)
        self.in_place = "in-place" in form and self.wanted is not None
        self.x = self.out = None
        if self.in_place and op == "all_gather":
            self.out = self.array(self.wanted, self.length)
            self.x = self.out[self.rank]
            return
        if lacks != "input":
            self.x = self.array(self.given, self.length)
        if self.in_place:
            self.out = self.x[self.rank] if op == "reduce_scatter" else self.x
        elif self.wanted is not None and "new" not in form:
            self.out = self.array(self.wanted, self.length)

    def variants(self) -> list[str]:
        if self.strided:
            # MPI's own reductions take no derived datatype.
            return ["copy"] if self.rule.reduces else super().variants()
        held = self.point.op in ("all_gather", "all_reduce") and self.point.form[0] == "blocking"
        return super().variants() + ["persistent"] * (held and "new" not in self.point.form)

    def ours(self) -> Fragment:
        arguments = [self.scope.constant(self.x)]
        if self.rule.root_only:
            arguments.append(f"root={self.root}")
        if self.out is not None and self.out is not self.x:
            arguments.append(f"out={self.scope.constant(self.out)}")
        return self.our_call(self.point.op, *arguments)

    def theirs(self, variant: str) -> Fragment:
        calls, result = MpiCalls(self.scope, variant, self.blocking), self.scope.constant(self.out)
        source = "IN_PLACE" if self.in_place else calls.source(self.x)
        if self.in_place and self.point.op == "all_gather":
            target = calls.buffer(self.out, read=self.rank, written=self.peer)
        elif self.in_place and self.point.op == "reduce_scatter":
            # MPI leaves every rank's result in its first row.
            target = calls.buffer(self.x, read=..., written=0)
            result = self.scope.constant(self.x[0])
        elif self.in_place:
            target = calls.buffer(self.x, read=..., written=...)
        elif self.out is None and self.wanted is not None:
            result, target = calls.allocated(str((*self.wanted.shape[:-1], self.length)))
        else:
            target = calls.target(self.out)
        rest = ["SUM"] * self.rule.reduces + [self.root] * bool(self.rule.root_only)
        calls.call(self.rule.mpi_method, source, target, *rest)
        return calls.fragment(result)

    def reset(self) -> None:
        if self.out is not None:
            NUMPY.fill(self.out, poisoned(self.wanted))
        if self.x is not None:
            NUMPY.fill(self.x, self.given)

    def is_right(self, result: Any) -> bool:
        if self.wanted is None:
            return result is None
        filled = self.out is None or self.in_place or holds(self.out, self.wanted, self.length)
        return filled and holds(result, self.wanted, self.length)


class Broadcast(Case):
    def prepare(self) -> None:
        self.wanted = self.tiles(self.count())[self.root, 0]
        self.x = self.array(self.wanted, self.count())

    def ours(self) -> Fragment:
        return self.our_call("broadcast", self.scope.constant(self.x), str(self.root))

    def theirs(self, variant: str) -> Fragment:
        calls = MpiCalls(self.scope, variant, self.blocking)
        argument = calls.source if self.rank == self.root else calls.target
        calls.call("Bcast", argument(self.x), self.root)
        return calls.fragment(self.scope.constant(self.x))

    def reset(self) -> None:
        NUMPY.fill(self.x, self.wanted if self.rank == self.root else poisoned(self.wanted))

    def is_right(self, result: Any) -> bool:
        return result is self.x and holds(result, self.wanted, self.count())


class Barrier(Case):
    def variants(self) -> list[str]:
        return ["plain"] + ["persistent"] * (self.point.form[0] == "blocking")

    def ours(self) -> Fragment:
        return self.our_call("barrier")

    def theirs(self, variant: str) -> Fragment:
        calls = MpiCalls(self.scope, variant, self.blocking)
        calls.call("Barrier")
        return calls.fragment()


class SplitClose(Case):
    """Both ranks join one child, in reverse order."""

    def variants(self) -> list[str]:
        return ["plain"]

    def ours(self) -> Fragment:
        split = f"child = comm.split(0, {self.peer})"
        return Fragment([split, "place = child.rank", "child.close()"], "place")

    def theirs(self, variant: str) -> Fragment:
        split = f"child = world.Split(0, {self.peer})"
        return Fragment([split, "place = child.rank", "child.Free()"], "place")

    def is_right(self, result: Any) -> bool:
        return bool(result == self.peer)
