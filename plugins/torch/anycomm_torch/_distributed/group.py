"""The ProcessGroup that `init_process_group("anycomm")` gives."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import anycomm
from anycomm_torch._distributed.tensors import (
    Copies,
    InvalidArgument,
    check_list,
    copy_back,
    flat,
    flat_output,
    only,
    rows,
    split,
    stacked,
)
from anycomm_torch._distributed.work import DONE, TorchWork, seconds
from anycomm_torch._options import REDUCE_OPS

Tensors = Sequence[Any]
Method = Callable[..., TorchWork]

_REDUCTIONS: dict[Any, Any] = {op: name for name, op in REDUCE_OPS.items()}


def _reduction(opts: Any) -> str:
    if opts is None:
        return "sum"
    op = opts.reduceOp.op
    if op not in _REDUCTIONS:
        raise InvalidArgument(
            f"the anycomm backend has no ReduceOp.{op.name}; use SUM, PRODUCT, MIN, MAX or AVG, "
            'or a group from new_group(backend="gloo")'
        )
    return str(_REDUCTIONS[op])


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _unsupported(what: str, fix: str) -> NoReturn:
    raise NotImplementedError(
        f'the anycomm backend has no {what}; {fix}, or use a group from new_group(backend="gloo")'
    )


def _validates(op: str) -> Callable[[Method], Method]:
    """Decorates a method that checks arguments, then makes the communicator's call `op`.

    If the method raises `InvalidArgument`, the call is still made, so that it counts on this rank.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def checked(self: "AnycommGroup", *args: Any, **keywords: Any) -> TorchWork:
            try:
                return method(self, *args, **keywords)
            except InvalidArgument as error:
                invalid = error
            if op not in ("send", "recv"):  # messages aren't counted, only collectives
                out = {"out": invalid} if op == "scatter" else {}
                getattr(self.communicator, op)(invalid, **out)
            raise invalid.error

        return checked

    return decorate


class AnycommGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The methods' names and arguments are torch's, and its C++ calls them too."""

    supports_coalescing = supports_splitting = False

    def __init__(self, store: Any, communicator: anycomm.Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._store = store
        self.communicator = communicator
        self._rank, self._size = communicator.rank, communicator.size
        self._local = communicator.backend == "shm"
        self._name = self._description = ""

    # torch keeps these in a group's C++ backends, and this group has none.

    def getBackendName(self) -> str:
        return "anycomm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: Any) -> Any:
        # From torch 2.14, batch_isend_irecv asks it whether it can coalesce.
        return self if device.type == "cpu" else super()._get_backend(device)

    def get_group_store(self) -> Any:
        return self._store

    def shutdown(self) -> None:
        try:
            self.communicator._lifecycle.close(None, drop_receives=True)
        except anycomm.CommTimeoutError as error:  # torch doesn't wait for work in flight
            warnings.warn(f"destroy_process_group stopped waiting: {error}", stacklevel=3)

    def abort(self) -> None:
        self.communicator.abort("its torch process group was aborted")

    def _run(
        self, opts: Any, outputs: Tensors, copies: Copies, *calls: Callable[..., Any]
    ) -> TorchWork:
        """Make the communicator's calls, then the copies that complete `outputs`."""
        timeout = None if opts is None else seconds(opts.timeout)
        if opts is None or opts.asyncOp:
            works = [call(timeout=timeout, async_op=True) for call in calls]
            return TorchWork(outputs, works, partial(copy_back, copies), local=self._local)
        for call in calls:
            call(timeout=timeout)
        copy_back(copies)
        return DONE

    def _uneven(self, outputs: Tensors, results: Tensors) -> TorchWork:
        copy_back(list(zip(outputs, results, strict=True)))
        return TorchWork(outputs)

    def barrier(self, opts: Any = None) -> TorchWork:
        return self._run(opts, (), [], self.communicator.barrier)

    @_validates("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor, copies = only(tensors), Copies()
        root = _root(opts)
        x = flat(tensor) if root == self._rank else flat_output(tensor, copies)
        return self._run(opts, [tensor], copies, partial(self.communicator.broadcast, x, root))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        # The commonest call of all, so it skips the general path.
        if type(tensors) is list and len(tensors) == 1 and opts is not None and not opts.asyncOp:
            tensor, op = tensors[0], _REDUCTIONS.get(opts.reduceOp.op)
            if op and tensor.dim() == 1:
                self.communicator.all_reduce(tensor, op, timeout=seconds(opts.timeout))
                return DONE
        return self._allreduce(tensors, opts)

    @_validates("all_reduce")
    def _allreduce(self, tensors: Tensors, opts: Any) -> TorchWork:
        return self.allreduce_coalesced([only(tensors)], opts)

    @_validates("all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        op, copies = _reduction(opts), Copies()
        calls = [partial(self.communicator.all_reduce, flat_output(t, copies), op) for t in tensors]
        return self._run(opts, tensors, copies, *calls)

    @_validates("reduce")
    def reduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor, root, copies = only(tensors), _root(opts), Copies()
        x = flat_output(tensor, copies) if root == self._rank else flat(tensor)
        call = partial(self.communicator.reduce, x, _reduction(opts), root)
        return self._run(opts, [tensor], copies, call)

    def _gather_buffer(self, tensors: Tensors, x: Any, copies: Copies) -> Any:
        out = x.new_empty((self._size, x.numel()))
        copies += zip(tensors, out, strict=True)
        return out

    @_validates("all_gather")
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        tensors, x, copies = only(outputs), flat(only(inputs)), Copies()
        if not check_list(tensors, self._size, x, self._rank):
            return self._uneven(tensors, self.communicator.all_gather_v(x))
        call = partial(self.communicator.all_gather, x, out=self._gather_buffer(tensors, x, copies))
        return self._run(opts, tensors, copies, call)

    @_validates("all_gather")
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        calls, copies = [], Copies()
        for index, x in enumerate(map(flat, inputs)):
            tensors = [of_rank[index] for of_rank in outputs]
            check_list(tensors, self._size, x)
            out = self._gather_buffer(tensors, x, copies)
            calls.append(partial(self.communicator.all_gather, x, out=out))
        return self._run(opts, [tensor for tensor, _ in copies], copies, *calls)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_validates("all_gather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        copies = Copies()
        calls = [
            partial(self.communicator.all_gather, flat(x), out=flat_output(out, copies))
            for out, x in zip(outputs, inputs, strict=True)
        ]
        return self._run(opts, outputs, copies, *calls)

    @_validates("gather")
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        x, root, copies = flat(only(inputs)), _root(opts), Copies()
        tensors, out = (), None
        if root == self._rank:
            check_list(tensors := only(outputs), self._size, x)
            out = self._gather_buffer(tensors, x, copies)
        return self._run(opts, tensors, copies, partial(self.communicator.gather, x, root, out=out))

    @_validates("gather")
    def gather_single(self, output: Any, input: Any, opts: Any = None) -> TorchWork:
        root, copies = _root(opts), Copies()
        out = flat_output(output, copies) if root == self._rank else None
        call = partial(self.communicator.gather, flat(input), root, out=out)
        return self._run(opts, [output], copies, call)

    @_validates("scatter")
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> TorchWork:
        tensor, root, copies = only(outputs), _root(opts), Copies()
        x = None
        if root == self._rank:
            check_list(only(inputs), self._size, tensor)
            x = stacked(only(inputs))
        call = partial(self.communicator.scatter, x, root, out=flat_output(tensor, copies))
        return self._run(opts, [tensor], copies, call)

    @_validates("reduce_scatter")
    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> TorchWork:
        output, parts = only(outputs), only(inputs)
        if check_list(parts, self._size, output, self._rank):
            return self.reduce_scatter_single(output, stacked(parts), opts)
        whole = torch.cat([flat(part).detach() for part in parts])
        mine = whole.split([part.numel() for part in parts])[self._rank]
        call = partial(self.communicator.all_reduce, whole, _reduction(opts))
        return self._run(opts, [output], [(output, mine)], call)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_validates("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        call, op, copies = self.communicator.reduce_scatter, _reduction(opts), Copies()
        calls = [
            partial(call, rows(flat(x), self._size), op, out=flat_output(out, copies))
            for out, x in zip(outputs, inputs, strict=True)
        ]
        return self._run(opts, outputs, copies, *calls)

    @_validates("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        # A rank can't tell from its own lists whether the others' are even.
        if len(outputs) != self._size or len(inputs) != self._size:
            raise InvalidArgument(f"both lists need a tensor for each of {self._size} ranks")
        return self._uneven(outputs, self.communicator.all_to_all_v([flat(x) for x in inputs]))

    @_validates("all_to_all")
    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> TorchWork:
        size, copies = self._size, Copies()
        if output_split_sizes or input_split_sizes:
            outputs = split(output, output_split_sizes, size)
            self.alltoall(outputs, split(input, input_split_sizes, size))
            return TorchWork([output])
        x, out = rows(flat(input), size), rows(flat_output(output, copies), size)
        return self._run(opts, [output], copies, partial(self.communicator.all_to_all, x, out=out))

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @_validates("send")
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> TorchWork:
        if tag:
            _unsupported("tags", "rely on the order of messages, keep streams apart with new_group")
        tensor = only(tensors)
        work = self.communicator.isend(flat(tensor), dstRank)
        return TorchWork([tensor], [work], local=False)

    @_validates("recv")
    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> TorchWork:
        if tag:
            _unsupported("tags", "rely on the order of messages, keep streams apart with new_group")
        tensor, copies = only(tensors), Copies()
        work = self.communicator.irecv(flat_output(tensor, copies), srcRank)
        return TorchWork([tensor], [work], partial(copy_back, copies), local=False, source=srcRank)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        _unsupported("wildcard receive", "name the sender with src=")
