"""The object calls, on a dict that holds the sender's rank and an array of one block."""

from typing import Any

from anycomm import _introspect
from anycomm.harness.bench._task import Spec, Task
from anycomm.harness.bench._timing import Action, Call


class _Objects(Task):
    def _object(self, row: int = 0) -> dict[str, Any]:
        spec = self.spec
        data = spec.arrays.of(spec.tiles()[spec.rank, row], spec.elements)
        return {"rank": spec.rank, "data": data}

    def _wrong(self, got: Any, source: int, row: int = 0) -> int:
        spec = self.spec
        if not isinstance(got, dict) or got.get("rank") != source or "data" not in got:
            return spec.elements
        return spec.arrays.wrong(got["data"], spec.tiles()[source, row], spec.elements)


class ObjectCollective(_Objects):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._op, self._root = spec.work.op, spec.where.root
        self._argument: Any = None
        if self._op == "scatter_object" and spec.rank == self._root:
            self._argument = [self._object(row) for row in range(spec.size)]
        elif "gather" in self._op or spec.rank == self._root:
            self._argument = self._object()

    def calls(self, comm: Any) -> list[Call]:
        root = () if self.spec.work.root is None else (self._root,)
        return [Call(getattr(comm, self._op), (self._argument, *root))]

    def baseline(self, comm: Any) -> list[Action | None]:
        return [_introspect.baseline(comm, self._op, self._argument, None, root=self._root)]

    def wrong(self, returned: tuple[Any, ...]) -> int:
        got, rank = returned[0], self.spec.rank
        if "gather" not in self._op:
            return self._wrong(got, self._root, rank if self._op == "scatter_object" else 0)
        if self._op == "gather_object" and rank != self._root:
            return 0
        return sum(self._wrong(item, source) for source, item in enumerate(got))


class ObjectPingPong(_Objects):
    units = 2

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.timed, self._peer = spec.rank == 0, 1 - spec.rank
        self._mine, self._order = self._object(), 1 if spec.rank == 0 else -1

    def calls(self, comm: Any) -> list[Call]:
        send = Call(comm.send_object, (self._mine, self._peer))
        return [send, Call(comm.recv_object, (self._peer,))][:: self._order]

    def baseline(self, comm: Any) -> list[Action | None]:
        send = _introspect.baseline(comm, "send_object", self._mine, None, root=self._peer)
        recv = _introspect.baseline(comm, "recv_object", None, None, root=self._peer)
        return [send, recv][:: self._order]

    def wrong(self, returned: tuple[Any, ...]) -> int:
        return self._wrong(returned[self._peer], self._peer)
