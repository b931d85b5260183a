"""Arrays sent from one rank to the other."""

from typing import Any

from _targets.whole_set.case import NUMPY, Case, holds
from _targets.whole_set.mpi_calls import MpiCalls
from _targets.whole_set.source import Fragment
from anycomm.harness.bench._data import poisoned


class SendRecv(Case):
    """One message, from the root."""

    def prepare(self) -> None:
        self.sends = self.rank == self.root
        self.wanted = self.tiles(self.count())[self.root, 0]
        self.x = self.array(self.wanted, self.count())

    def variants(self) -> list[str]:
        held = self.point.op == "pingpong" and not self.strided
        return super().variants() + ["persistent"] * held

    def ours(self) -> Fragment:
        method = "send" if self.sends else "recv"
        return self.our_call(method, self.scope.constant(self.x), str(self.peer))

    def theirs(self, variant: str) -> Fragment:
        calls = MpiCalls(self.scope, variant, blocking=True)
        if self.sends:
            calls.call("Send", calls.source(self.x), self.peer)
            return calls.fragment()
        calls.call("Recv", calls.target(self.x), self.peer)
        return calls.fragment(self.scope.constant(self.x))

    def reset(self) -> None:
        NUMPY.fill(self.x, self.wanted if self.sends else poisoned(self.wanted))

    def is_right(self, result: Any) -> bool:
        return self.sends or (result is self.x and holds(result, self.wanted, self.count()))


class IsendIrecv(Case):
    """Each rank posts its receives, then its sends, and waits for all."""

    messages = 1

    def prepare(self) -> None:
        tiles = self.tiles(self.count())[:, : self.messages]
        self.wanted = tiles[self.peer]
        self.xs = [self.array(tile, self.count()) for tile in tiles[self.rank]]
        self.outs = [self.array(tile, self.count()) for tile in self.wanted]

    def ours(self) -> Fragment:
        posts = [("irecv", out) for out in self.outs] + [("isend", x) for x in self.xs]
        works = [self.scope.variable() for _ in posts]
        start = [
            f"{work} = comm.{method}({self.scope.constant(array)}, {self.peer})"
            for work, (method, array) in zip(works, posts, strict=True)
        ]
        finish = [f"{work}.wait()" for work in works]
        return Fragment(start, self.scope.constant(self.outs), finish=finish)

    def theirs(self, variant: str) -> Fragment:
        calls = MpiCalls(self.scope, variant, blocking=False)
        for out in self.outs:
            calls.call("Recv", calls.target(out), self.peer)
        for x in self.xs:
            calls.call("Send", calls.source(x), self.peer)
        return calls.fragment(self.scope.constant(self.outs))

    def reset(self) -> None:
        for out, tile in zip(self.outs, self.wanted, strict=True):
            NUMPY.fill(out, poisoned(tile))

    def is_right(self, result: Any) -> bool:
        return len(result) == self.messages and all(
            holds(got, tile, self.count()) for got, tile in zip(result, self.wanted, strict=True)
        )


class Halo(IsendIrecv):
    messages = 2


class Exchange(IsendIrecv):
    def variants(self) -> list[str]:
        posted = super().variants()
        return posted + [f"Sendrecv {variant}" for variant in posted] * self.blocking

    def ours(self) -> Fragment:
        pairs = (f"[({self.scope.constant(a)}, {self.peer})]" for a in (*self.xs, *self.outs))
        return self.our_call("exchange", *pairs)

    def theirs(self, variant: str) -> Fragment:
        if not variant.startswith("Sendrecv"):
            return super().theirs(variant)
        calls = MpiCalls(self.scope, variant.removeprefix("Sendrecv "), blocking=True)
        source, target = calls.source(self.xs[0]), calls.target(self.outs[0])
        calls.call("Sendrecv", source, self.peer, 0, target, self.peer)
        return calls.fragment(self.scope.constant(self.outs))
