"""One rank's end of a pipeline."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from numbers import Real
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, final

from anycomm import _introspect
from anycomm._arrays import adapter_named
from anycomm._device import CPU, Device
from anycomm._errors import CommError
from anycomm.pipeline._flow import Flow
from anycomm.pipeline._grouped import GroupedSteps
from anycomm.pipeline._links import check_agreement, checked_rank, links_of
from anycomm.pipeline._posted import PostedSteps
from anycomm.pipeline._spec import Spec, Specs

if TYPE_CHECKING:
    from anycomm import Communicator


def _gradients(activations: Mapping[int, Specs]) -> dict[int, Spec]:
    """Those of a container are not declared, since any of its leaves may have none."""
    return {
        peer: Spec(spec.shape, spec.dtype)
        for peer, spec in activations.items()
        if isinstance(spec, Spec)
    }


@final
class Stage:
    """Queues activations and gradients to send and to receive, and moves them a step at a time.

    All ranks of `comm` construct one together. Tensors arrive as arrays of the framework named by
    `arrays`, on `device`: by default `comm.device`, or the host for NumPy. `peers` are the ranks
    that this stage talks to, by default all.

    `inputs` declares the activations that come from a rank, and `outputs` those that go to one,
    and with them the gradients that go the other way. A declared link sends no headers. Both of
    its ends must declare the same.

    An activation may be a container of tensors, which a container of Specs declares. Its gradient
    is a container with None, or nothing, for each leaf that has none.
    """

    def __init__(
        self,
        comm: "Communicator",
        *,
        arrays: str,
        device: str | None = None,
        peers: Iterable[int] | None = None,
        inputs: Mapping[int, Specs] | None = None,
        outputs: Mapping[int, Specs] | None = None,
    ) -> None:
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._comm = comm
        self._links = links = links_of(comm.rank, comm.size, peers, inputs, outputs)
        target = Device(device) if device is not None else CPU if arrays == "numpy" else comm.device
        # Raises before any communication if this framework has no arrays on this device.
        adapter_named(arrays).empty((0,), "uint8", target)
        check_agreement(comm.all_gather_object(links))
        back, sent_back = _gradients(links.outputs), _gradients(links.inputs)
        self._flows = self._forward, self._backward = (
            Flow("activation", comm.rank, links.outputs, links.inputs, {}, arrays, target),
            Flow("gradient", comm.rank, sent_back, back, links.inputs, arrays, target),
        )
        with ExitStack() as closing:
            self._steps = (
                GroupedSteps(comm, self._flows, links.peers, closing)
                if _introspect.stream_ordered(comm)
                else PostedSteps(comm, self._flows, closing)
            )
            self._closing: ExitStack | None = closing.pop_all()
        self._failure: CommError | None = None

    @property
    def activations(self) -> deque[Any]:
        """The activations that have arrived, oldest first. Take them with `popleft`."""
        return self._forward.arrived

    @property
    def gradients(self) -> deque[Any]:
        """The gradients that have arrived, oldest first."""
        return self._backward.arrived

    @property
    def queued(self) -> int:
        """The number of transfers that have yet to run."""
        return sum(len(flow.sends) + len(flow.recvs) for flow in self._flows)

    def queue_activation(self, x: Any, dst: int) -> None:
        """Queue a send. `x` is not copied, and must not change until its step has run."""
        self._forward.queue(x, self._peer(dst, "dst"))

    def queue_gradient(self, x: Any, dst: int) -> None:
        """Queue a send. `x` is not copied, and must not change until its step has run."""
        self._backward.queue(x, self._peer(dst, "dst"))

    def expect_activation(self, src: int) -> None:
        """Queue a receive."""
        self._forward.recvs.append(self._peer(src, "src"))

    def expect_gradient(self, src: int) -> None:
        """Queue a receive."""
        self._backward.recvs.append(self._peer(src, "src"))

    def run_communication(self, *, timeout: float | None = None) -> None:
        """Run the next transfer of each of the four queues, all at once, and wait for them."""
        self._check_usable()
        if timeout is not None and not isinstance(timeout, Real):
            raise TypeError(f"timeout is a number of seconds, or None; got {timeout!r}")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be positive; got {timeout}")
        if not self.queued:
            raise RuntimeError(
                f"rank {self.rank} has nothing queued; queue or expect an activation or a "
                "gradient before run_communication(), or test stage.queued"
            )
        for flow in self._flows:
            flow.check_next()
        if isinstance(self._steps, GroupedSteps):
            self._steps.refuse_capture()
        try:
            self._steps.run(timeout)
        except CommError as error:
            self._failure = error
            raise
        except BaseException as error:
            # Half a step can't be taken back, and the peers are waiting for the other half.
            reason = f"a pipeline step stopped on {type(error).__name__}: {error}"
            self._failure = CommError(reason, [self.rank])
            self._comm.abort(reason)
            raise

    def close(self) -> None:
        """Release the stage's channels, leaving `comm` open. Collective; may be called twice.

        With transfers still queued it raises, and the stage stays open.
        """
        if self._closing is not None:
            self._check_drained()
            closing, self._closing = self._closing, None
            closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        closing, self._closing = self._closing, None
        if closing is None:
            return
        if error is not None:
            closing.__exit__(kind, error, traceback)
            return
        with closing:  # so that an error here reaches the peers too
            self._check_drained()

    def _peer(self, rank: int, name: str) -> int:
        self._check_usable()
        rank = checked_rank(self.size, rank, name)
        if rank not in self._links.peers:
            raise ValueError(f"rank {rank} is not among this stage's peers; add it to `peers`")
        return rank

    def _check_usable(self) -> None:
        if self._failure is not None:
            raise type(self._failure)(str(self._failure), self._failure.ranks)
        if self._closing is None:
            raise ValueError("this stage is closed")

    def _check_drained(self) -> None:
        if self.queued and self._failure is None:
            left = [
                f"{flow.kind}s {way} ranks {peers}"
                for flow in self._flows
                for way, peers in (("to", [s.dst for s in flow.sends]), ("from", list(flow.recvs)))
                if peers
            ]
            raise RuntimeError(
                f"rank {self.rank} is closing its stage with transfers queued: {'; '.join(left)}. "
                "Call run_communication() until stage.queued is 0"
            )
