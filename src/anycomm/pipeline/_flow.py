"""The queued transfers of one kind of tensor."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from anycomm._arrays import adapter_named, adapter_of
from anycomm._device import Device
from anycomm.pipeline._spec import Spec, spec_of

if TYPE_CHECKING:
    from anycomm import Communicator


class Flow:
    """The send and receive queues for one kind of tensor: activations or gradients."""

    def __init__(
        self,
        kind: str,
        rank: int,
        sent: Mapping[int, Spec],
        received: Mapping[int, Spec],
        arrays: str,
        device: Device,
    ) -> None:
        self.kind = kind
        self.sends: deque[tuple[Any, Spec, int]] = deque()
        self.recvs: deque[int] = deque()
        self.arrived: deque[Any] = deque()
        self._rank = rank
        self.sent, self.received = sent, received
        """The specs that are declared, by peer."""
        self._arrays, self._device = arrays, device

    def queue(self, tensor: Any, dst: int) -> None:
        spec = spec_of(tensor)
        declared = self.sent.get(dst, spec)
        if (spec.shape, spec.dtype) != (declared.shape, declared.dtype):
            raise ValueError(
                f"this {self.kind} for rank {dst} is {spec}, but the link is declared as "
                f"{declared}; declare nothing for a link whose shapes vary"
            )
        self.sends.append((tensor, declared, dst))

    def check_next(self) -> None:
        to_self = bool(self.sends) and self.sends[0][2] == self._rank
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
        tensor, spec, _ = self.sends.popleft()
        copy = self.empty(spec)
        channel.exchange([(tensor, me)], [(copy, me)], timeout=timeout)
        self.deliver(copy, spec)
        return True

    def empty(self, spec: Spec) -> Any:
        return adapter_named(self._arrays).empty(spec.shape, spec.dtype, self._device)

    def deliver(self, array: Any, spec: Spec) -> None:
        if spec.requires_grad:
            adapter_of(array).require_grad(array)
        self.arrived.append(array)
