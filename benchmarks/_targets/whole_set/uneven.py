"""The collectives on arrays whose lengths differ, and which the receiver doesn't know."""

from typing import Any

import numpy as np

from _targets.whole_set.case import RANKS, Case, holds
from _targets.whole_set.mpi_calls import MpiCalls
from _targets.whole_set.source import Fragment


class _Uneven(Case):
    wanted: list[tuple[np.ndarray, int]]
    """The tile and the length of the array from each rank."""

    def share_lengths(self, calls: MpiCalls, method: str, arrays: list[np.ndarray]) -> None:
        """Sets `lengths` to the list of what each rank will send here."""
        scope, mpi = self.scope, self.scope.mpi
        mine, every = np.zeros(len(arrays), np.int64), np.zeros(RANKS, np.int64)
        for at, array in enumerate(arrays):
            calls.statement(f"{scope.constant(mine)}[{at}] = len({scope.constant(array)})")
        calls.call(method, *(scope.constant([mpi.buffer(a), mpi.INT64_T]) for a in (mine, every)))
        calls.statement(f"lengths = {scope.constant(every)}.tolist()")

    def receive_joined(self, calls: MpiCalls, method: str, source: str) -> Fragment:
        joined, _ = calls.allocated("sum(lengths)")
        calls.call(method, source, f"[{joined}, lengths, FLOAT]")
        calls.statement(f"parts = [{joined}[: lengths[0]], {joined}[lengths[0] :]]")
        return calls.fragment("parts")

    def is_right(self, result: Any) -> bool:
        return len(result) == RANKS and all(
            holds(part, *wanted) for part, wanted in zip(result, self.wanted, strict=True)
        )


class AllGatherV(_Uneven):
    def prepare(self) -> None:
        lengths = [self.count() + rank for rank in range(RANKS)]
        self.wanted = [(self.tiles(n)[rank, 0], n) for rank, n in enumerate(lengths)]
        self.x = self.array(*self.wanted[self.rank])

    def ours(self) -> Fragment:
        return self.our_call("all_gather_v", self.scope.constant(self.x))

    def theirs(self, variant: str) -> Fragment:
        calls = MpiCalls(self.scope, variant, blocking=True)
        self.share_lengths(calls, "Allgather", [self.x])
        return self.receive_joined(calls, "Allgatherv", calls.source(self.x))


class AllToAllV(_Uneven):
    """The parts are separate arrays, so MPI must pack them for Alltoallv or send each alone."""

    def prepare(self) -> None:
        def part(source: int, target: int) -> tuple[np.ndarray, int]:
            length = self.count(RANKS) + source
            return self.tiles(length)[source, target], length

        self.wanted = [part(source, self.rank) for source in range(RANKS)]
        self.parts = [self.array(*part(self.rank, target)) for target in range(RANKS)]

    def variants(self) -> list[str]:
        return [*super().variants(), "Alltoallv"]

    def ours(self) -> Fragment:
        return self.our_call("all_to_all_v", self.scope.constant(self.parts))

    def theirs(self, variant: str) -> Fragment:
        calls, constant = MpiCalls(self.scope, variant, blocking=True), self.scope.constant
        self.share_lengths(calls, "Alltoall", self.parts)
        if variant == "Alltoallv":
            lengths, mpi = [len(part) for part in self.parts], self.scope.mpi
            packed = np.ones(sum(lengths), np.float32)
            for piece, part in zip(np.split(packed, lengths[:1]), self.parts, strict=True):
                calls.statement(f"{constant(piece)}[...] = {constant(part)}")
            source = constant([mpi.buffer(packed), lengths, mpi.FLOAT])
            return self.receive_joined(calls, "Alltoallv", source)
        received, target = calls.allocated(f"lengths[{self.peer}]")
        calls.call("Sendrecv", calls.source(self.parts[self.peer]), self.peer, 0, target, self.peer)
        items = {self.rank: f"{constant(self.parts[self.rank])}.copy()", self.peer: received}
        calls.statement(f"parts = [{items[0]}, {items[1]}]")
        return calls.fragment("parts")
