"""Makes the calls of one torch group on its communicator."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.distributed import distributed_c10d

import anycomm
from anycomm_torch._distributed import plans
from anycomm_torch._distributed.errors import as_runtime_error
from anycomm_torch._distributed.mailbox import Mailbox
from anycomm_torch._distributed.tensors import Plan, copy_back, is_called_from, source, target
from anycomm_torch._distributed.work import DONE, CollectiveWork, MessageWork, TorchWork, seconds

T = TypeVar("T")


class Collective(NamedTuple):
    plan: Callable[..., list[Plan]]
    name: str
    """The communicator's call that it counts as, and the profiler's name for it."""
    options: Any
    """The class of its last argument."""
    arguments: int


COLLECTIVES = {
    method: Collective(getattr(plans, method), name, getattr(c10d, f"{options}Options"), arguments)
    for method, name, options, arguments in [
        ("barrier", "barrier", "Barrier", 1),
        ("broadcast", "broadcast", "Broadcast", 2),
        ("allreduce", "all_reduce", "Allreduce", 2),
        ("allreduce_coalesced", "all_reduce", "AllreduceCoalesced", 2),
        ("reduce", "reduce", "Reduce", 2),
        ("allgather", "all_gather", "Allgather", 3),
        ("allgather_coalesced", "all_gather", "Allgather", 3),
        ("all_gather_single", "all_gather", "Allgather", 3),
        ("all_gather_single_coalesced", "all_gather", "Allgather", 3),
        ("gather", "gather", "Gather", 3),
        ("gather_single", "gather", "Gather", 3),
        ("scatter", "scatter", "Scatter", 3),
        ("reduce_scatter", "reduce_scatter", "ReduceScatter", 3),
        ("reduce_scatter_single", "reduce_scatter", "ReduceScatter", 3),
        ("reduce_scatter_single_coalesced", "reduce_scatter", "ReduceScatter", 3),
        ("alltoall", "all_to_all", "AllToAll", 3),
        ("all_to_all_single", "all_to_all", "AllToAll", 5),
    ]
}
"""By the names of torch's methods, which include those that it had before 2.13."""
COLLECTIVES |= {
    "_allgather_base": COLLECTIVES["all_gather_single"],
    "allgather_into_tensor_coalesced": COLLECTIVES["all_gather_single_coalesced"],
    "gather_into_tensor": COLLECTIVES["gather_single"],
    "_reduce_scatter_base": COLLECTIVES["reduce_scatter_single"],
    "reduce_scatter_tensor_coalesced": COLLECTIVES["reduce_scatter_single_coalesced"],
    "alltoall_base": COLLECTIVES["all_to_all_single"],
}


def _further(plan: Plan, errors: list[anycomm.CommError]) -> Iterator[object]:
    for steps in plan.steps:
        if (error := (yield from steps)) is not None:
            errors.append(error)
    copy_back(plan.copies)


def _guarded(call: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    compiler = set_eval_frame(None)  # or torch.compile would compile what this calls
    try:
        return call(*arguments)
    except anycomm.CommError as error:
        as_runtime_error(error)
        raise
    finally:
        set_eval_frame(compiler)


class Calls:
    def __init__(self, communicator: anycomm.Communicator, timeout: timedelta) -> None:
        self.communicator, self.rank, self.size = communicator, communicator.rank, communicator.size
        self.on_one_host = communicator.backend == "shm"
        cores = len(os.sched_getaffinity(0))
        self.overlaps = not self.on_one_host or cores > self.size * torch.get_num_threads()
        """Whether DDP gains by overlap: on one host, reducing needs a core that is spare."""
        self.embedded: Any = communicator._lifecycle.embed()
        self._mailbox = Mailbox(communicator, self.embedded)
        self.set_timeout(timeout)

    def collective(self, collective: Collective, arguments: Sequence[Any]) -> TorchWork:
        return _guarded(self._collective, (collective, arguments))

    def plain_all_reduce(
        self, tensor: Any, x: Any, reduction: str, async_op: bool
    ) -> TorchWork | None:
        """Gives what `torch.distributed.all_reduce` does. `x` is on the tensor's own memory."""
        arguments = "all_reduce", x, None, reduction, None, async_op, None
        request = _guarded(self.embedded.collective, arguments)
        return CollectiveWork(self, tensor, [request], []) if async_op else None

    def _collective(self, collective: Collective, arguments: Sequence[Any]) -> TorchWork:
        embedded, opts = self.embedded, arguments[-1]
        try:
            planned = collective[0](self, *arguments)
        except BaseException as error:
            embedded.refuse(collective.name, error)
            raise
        timeout, asynchronous = seconds(opts.timeout), opts.asyncOp
        errors: list[anycomm.CommError] = []
        requests = []
        for plan in planned:
            further = _further(plan, errors) if plan.steps or plan.copies else None
            request = embedded.collective(
                plan.name, plan.x, plan.out, plan.reduction, plan.root,
                asynchronous, timeout, plan.label, further,
            )  # fmt: skip
            if asynchronous:
                requests.append(request)
        if not asynchronous and errors:
            raise errors[0]
        if not asynchronous and is_called_from(distributed_c10d):
            return DONE
        return CollectiveWork(self, arguments[0] if len(arguments) > 1 else (), requests, errors)

    def send(self, tensors: Sequence[Any], peer: int, tag: int) -> TorchWork:
        return _guarded(self._message, (True, plans.only(tensors), peer, tag))

    def recv(self, tensors: Sequence[Any], peer: int, tag: int) -> TorchWork:
        return _guarded(self._message, (False, plans.only(tensors), peer, tag))

    def recv_anysource(self, tensors: Sequence[Any], tag: int) -> TorchWork:
        return _guarded(self._message, (False, plans.only(tensors), None, tag))

    def _message(self, sending: bool, tensor: Any, peer: Any, tag: int) -> TorchWork:
        if sending:
            return MessageWork(tensor, self._mailbox.send(source(tensor), peer, tag), None)
        copies: list[Any] = []
        return MessageWork(tensor, self._mailbox.receive(target(tensor, copies), peer, tag), copies)

    def monitored_barrier(self, timeout: timedelta | None) -> None:
        """As on Gloo, only rank 0 minds the timeout, and the errors begin with Gloo's words."""
        timeout = self.timeout if timeout is None or timeout < timedelta(0) else timeout
        milliseconds = timeout // timedelta(milliseconds=1)
        limit = max(timeout.total_seconds(), 1e-9) if self.rank == 0 else None
        label = "monitored_barrier()"
        try:
            self.embedded.collective("barrier", None, None, None, None, False, limit, label)
        except anycomm.CommError as error:
            late = ", ".join(str(rank) for rank in error.ranks if rank)
            if self.rank:
                verdict = (
                    f"Rank {self.rank} successfully reached monitoredBarrier, but received errors "
                    "while waiting for send/recv from rank 0"
                )
            elif milliseconds and late:
                ranks = "Ranks" if "," in late else "Rank"
                verdict = f"{ranks} {late} failed to pass monitoredBarrier in {milliseconds} ms"
            else:
                verdict = f"Rank 0 timed out in monitoredBarrier after {milliseconds} ms"
            error.args = (f"{verdict}: {error}",)
            as_runtime_error(error)
            raise

    def calls_made(self) -> int:
        return int(self.embedded.calls_made()) + self._mailbox.calls_made()

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for communicator in (self.communicator, self._mailbox.tagged):
            communicator._lifecycle.set_timeout(seconds(timeout) or float("inf"))

    def close(self) -> None:
        try:
            for communicator in (self.communicator, self._mailbox.tagged):
                try:
                    communicator.close()
                except anycomm.CommTimeoutError as error:  # torch doesn't wait for work in flight
                    warnings.warn(f"destroy_process_group stopped waiting: {error}", stacklevel=2)
        except anycomm.CommError as error:
            self._mailbox.tagged.close()
            raise as_runtime_error(error) from None
        finally:
            self._mailbox.stop()

    def abort(self) -> None:
        self.communicator.abort("its torch process group was aborted")
        self.close()
