"""The queued transfers of one kind of tensor."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from anycomm._arrays import adapter_named
from anycomm._containers.tree import Tree
from anycomm._device import Device
from anycomm._outline import EMPTY, first_difference
from anycomm.pipeline._headers import Headers, header_of
from anycomm.pipeline._spec import Spec, Specs, outline_of, specs_of

if TYPE_CHECKING:
    from anycomm import Communicator


class Send(NamedTuple):
    value: Any
    specs: Specs
    header: bytes
    """Empty where the receiver needs none."""
    dst: int


class Flow:
    """The send and receive queues for one kind of tensor: activations or gradients.

    `sent` and `received` are the specs that are declared, by peer. What goes to a peer in
    `sent_from` may be any part of that container: the gradients of the leaves that have one.
    """

    def __init__(
        self,
        kind: str,
        rank: int,
        sent: Mapping[int, Specs],
        received: Mapping[int, Specs],
        sent_from: Mapping[int, Specs],
        arrays: str,
        device: Device,
    ) -> None:
        self.kind, self.received, self.headers = kind, received, Headers()
        self.sends: deque[Send] = deque()
        self.recvs: deque[int] = deque()
        self.arrived: deque[Any] = deque()
        self._rank, self._sent = rank, sent
        self._outlines = {dst: outline_of(specs) for dst, specs in {**sent_from, **sent}.items()}
        self._adapter, self._device = adapter_named(arrays), device

    def queue(self, value: Any, dst: int) -> None:
        specs = specs_of(value)
        if dst in self._outlines:
            self._check(specs, dst)
        needs_header = dst not in self._sent and dst != self._rank
        header = header_of(specs) if needs_header else b""
        self.sends.append(Send(value, self._sent.get(dst, specs), header, dst))

    def _check(self, specs: Specs, dst: int) -> None:
        given, declared = outline_of(specs), self._outlines[dst]
        if dst not in self._sent:
            given = [entry for entry in given if entry[2] not in ("None", EMPTY)]
            places = tuple(place for place, _, _ in given)
            declared = [entry for entry in declared if entry[0].startswith(places)]
        if found := first_difference(given, declared):
            path, text, wanted = found
            raise ValueError(
                f"this {self.kind}{path} for rank {dst} is {text}, but the link is declared as "
                f"{wanted}{' there' * bool(path)}; declare nothing for a link whose shapes vary"
            )

    def check_next(self) -> None:
        to_self = bool(self.sends) and self.sends[0].dst == self._rank
        from_self = bool(self.recvs) and self.recvs[0] == self._rank
        if to_self != from_self:
            raise ValueError(
                f"rank {self._rank} would wait for itself: a stage must expect the {self.kind} "
                "that it sends to itself in the same step"
            )

    def copy_to_self(self, channel: "Communicator", timeout: float | None) -> bool:
        """Run the next send and receive if they are between this stage and itself."""
        me = self._rank
        if not self.recvs or self.recvs[0] != me:
            return False
        self.recvs.popleft()
        value, specs, _, _ = self.sends.popleft()
        (copy,) = channel.exchange([(value, me)], [(self.empty(specs), me)], timeout=timeout)
        self.deliver(copy, specs)
        return True

    def empty(self, specs: Specs) -> Any:
        """What to receive into."""
        tree, make, device = Tree(specs, "x"), self._adapter.empty, self._device
        return tree.rebuild(
            [
                make(spec.shape, spec.dtype, device) if isinstance(spec, Spec) else spec
                for spec in tree.leaves
            ]
        )

    def deliver(self, received: Any, specs: Specs) -> None:
        tree, adapter = Tree(received, "x"), self._adapter
        tensors = {at: it for at, it in enumerate(Tree(specs, "x").leaves) if isinstance(it, Spec)}
        if adapter.immutable:
            made = adapter.freeze([tree.leaves[at] for at in tensors], [None] * len(tensors))
            frozen = dict(zip(tensors, made, strict=True))
            received = tree.rebuild([frozen.get(at, it) for at, it in enumerate(tree.leaves)])
        else:
            for at, spec in tensors.items():
                if spec.requires_grad:
                    adapter.require_grad(tree.leaves[at])
        self.arrived.append(received)
