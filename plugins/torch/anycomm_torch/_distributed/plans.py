"""Each of torch's collectives as calls on the communicator.

A function here takes the group, and the arguments of the `Backend` method that has its name.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from anycomm_torch._arrays import DTYPES
from anycomm_torch._distributed import uneven
from anycomm_torch._distributed.errors import InvalidArgument
from anycomm_torch._distributed.tensors import Plan, apart, source, target
from anycomm_torch._options import REDUCE_OPS

if TYPE_CHECKING:
    from anycomm_torch._distributed.calls import Calls

Tensors = Sequence[Any]
Steps = Iterator[object]

# A ReduceOp's hash is its kind, and takes half as long to get as its `op`.
_REDUCTIONS = {hash(dist.ReduceOp(op)): name for name, op in REDUCE_OPS.items()}
_FLOATS = frozenset(dtype for dtype in DTYPES.values() if dtype.is_floating_point)
_INTEGERS = frozenset(dtype for dtype in DTYPES.values() if not dtype.is_complex) - _FLOATS
_KNOWN = frozenset(DTYPES.values())
_UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_DIRECT_BYTES = 64 << 10
"""From this length the tensors of a gather's or scatter's list are not copied to one buffer."""


def _listed(tensors: Any) -> Any:
    return [tensors] if type(tensors) is not list and isinstance(tensors, torch.Tensor) else tensors


def only(tensors: Any) -> Any:
    tensors = _listed(tensors)
    if len(tensors) != 1:
        raise InvalidArgument(f"this call takes one tensor a rank; got {len(tensors)}")
    return tensors[0]


def _alike(tensors: Any) -> Any:
    """Gloo lets a rank give several tensors, as it once had one for each GPU."""
    tensors = _listed(tensors)
    if len(tensors) != 1:
        _check_list(tensors, len(tensors) or 1, tensors[0] if tensors else None)
    return tensors


def _check_list(tensors: Tensors, size: int, like: Any, rank: int | None = None) -> bool:
    """Check that there is a tensor for each rank. Returns whether all are as long as `like`.

    A tensor of another length is an error; if `rank` is given, only that rank's tensor is.
    """
    if len(tensors) != size:
        raise InvalidArgument(
            f"the list needs a tensor for each of {size} ranks; got {len(tensors)}"
        )
    even, length = True, like.numel()
    for index, tensor in enumerate(tensors):
        if tensor.dtype != like.dtype:
            raise InvalidArgument(f"tensor {index} of the list is {tensor.dtype}, not {like.dtype}")
        if tensor.numel() != length:
            even = False
            if rank in (None, index):
                raise InvalidArgument(
                    f"tensor {index} of the list needs {length} elements; it has {tensor.numel()}"
                )
    return even


def _rows(array: Any, size: int) -> Any:
    if len(array) % size:
        raise InvalidArgument(f"{len(array)} elements don't divide among {size} ranks")
    return array.reshape(size, len(array) // size)


def _by_dtype(arrays: Sequence[Any]) -> list[list[int]]:
    positions: dict[Any, list[int]] = {}
    for position, array in enumerate(arrays):
        positions.setdefault(array.dtype, []).append(position)
    return list(positions.values())


def _hand_out(whole: Any, parts: Sequence[Any]) -> Steps:
    start = 0
    for part in parts:
        part[...] = whole[start : start + len(part)]
        start += len(part)
    yield None


# Reductions


def _spelling(op: Any) -> str:
    return f"ReduceOp.{getattr(op, 'op', op).name}"


def _reduction(opts: Any, tensor: Any) -> str:
    name = _REDUCTIONS.get(hash(opts.reduceOp))
    if name is None:
        raise InvalidArgument(f"{_spelling(opts.reduceOp)} is only for NCCL")
    dtype = tensor.dtype
    if dtype not in (_INTEGERS if name[0] == "b" else _KNOWN) or (
        name == "avg" and dtype is torch.bool
    ):
        raise InvalidArgument(f"{dtype} has no {_spelling(opts.reduceOp)}")
    return name


def _reducing(group: "Calls", plan: Plan, reduction: str, result: Any) -> Plan:
    """`result` is None on a rank that gets none."""
    plan.reduction = reduction
    if reduction == "avg" and plan.x.dtype.kind in "iu":
        root = "" if plan.root is None else f", root={plan.root}"
        plan.label = f"{plan.name}({plan.x.dtype}{list(plan.x.shape)}, op=avg{root})"
        plan.reduction = "sum"
        if result is not None:
            plan.steps.append(_divide(result, group.size))
    return plan


def _divide(total: Any, size: int) -> Steps:
    """Towards zero, as Lightning does on Gloo, which has no average of integers."""
    wide = total.astype(np.int64 if total.dtype.kind == "i" else np.uint64)
    total[...] = (wide - np.fmod(wide, size)) // size
    yield None


def allreduce(group: "Calls", tensors: Tensors, opts: Any) -> list[Plan]:
    tensors = _alike(tensors)
    first = tensors[0]
    reduction = _reduction(opts, first)
    if first.is_sparse:
        if reduction != "sum":
            raise InvalidArgument("a sparse tensor takes only ReduceOp.SUM")
        return [uneven.sparse_sum(group, tensors)]
    copies: list[Any] = []
    x = target(first, copies, True)
    plan = _reducing(group, Plan("all_reduce", x, None, copies), reduction, x)
    for tensor in tensors[1:]:
        other = target(tensor, copies, True)
        _UFUNCS[reduction](x, other, out=x)
        plan.steps.append(_hand_out(x, [other]))
    return [plan]


def allreduce_coalesced(group: "Calls", tensors: Tensors, opts: Any) -> list[Plan]:
    if len(tensors) == 1:
        return allreduce(group, tensors, opts)
    copies: list[Any] = []
    arrays, plans = [target(tensor, copies, True) for tensor in tensors], []
    for positions in _by_dtype(arrays):
        parts = [arrays[at] for at in positions]
        whole, reduction = np.concatenate(parts), _reduction(opts, tensors[positions[0]])
        plans.append(_reducing(group, Plan("all_reduce", whole, None, []), reduction, whole))
        plans[-1].steps.append(_hand_out(whole, parts))
    return _ending_with(plans, copies)


def _ending_with(plans: list[Plan], copies: list[Any]) -> list[Plan]:
    if plans:
        plans[-1].copies = copies
    return plans


def reduce(group: "Calls", tensors: Tensors, opts: Any) -> list[Plan]:
    tensor, root = only(tensors), opts.rootRank
    copies: list[Any] = []
    x = target(tensor, copies, True) if root == group.rank else source(tensor)
    plan = Plan("reduce", x, None, copies, root)
    return [_reducing(group, plan, _reduction(opts, tensor), x if root == group.rank else None)]


def _reduce_rows(group: "Calls", output: Any, x: Any, opts: Any) -> Plan:
    copies: list[Any] = []
    out = target(output, copies)
    plan = Plan("reduce_scatter", _rows(apart(x, out, group.rank), group.size), out, copies)
    return _reducing(group, plan, _reduction(opts, output), out)


def reduce_scatter_single(group: "Calls", output: Any, input: Any, opts: Any) -> list[Plan]:
    return [_reduce_rows(group, output, source(input), opts)]


def reduce_scatter_single_coalesced(
    group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any
) -> list[Plan]:
    pairs = zip(outputs, inputs, strict=True)
    return [_reduce_rows(group, output, source(input), opts) for output, input in pairs]


def reduce_scatter(group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any) -> list[Plan]:
    output, tensors = only(outputs), only(inputs)
    even = _check_list(tensors, group.size, output, group.rank)
    parts = [source(tensor) for tensor in tensors]
    whole = np.concatenate(parts)
    if even:
        return [_reduce_rows(group, output, whole, opts)]
    copies: list[Any] = []
    mine = whole[sum(map(len, parts[: group.rank])) :][: len(parts[group.rank])]
    plan = _reducing(group, Plan("all_reduce", whole, None, copies), _reduction(opts, output), mine)
    plan.steps.append(_hand_out(mine, [target(output, copies)]))
    return [plan]


# Moving data


def barrier(group: "Calls", opts: Any) -> list[Plan]:
    return [Plan("barrier", None, None, [])]


def broadcast(group: "Calls", tensors: Tensors, opts: Any) -> list[Plan]:
    tensors, root = _alike(tensors), opts.rootRank
    index = opts.rootTensor if len(tensors) > 1 else 0
    if not 0 <= index < len(tensors):
        raise InvalidArgument(f"rootTensor is {index}, and the list has {len(tensors)} tensors")
    copies: list[Any] = []
    x = source(tensors[index]) if root == group.rank else target(tensors[index], copies)
    plan = Plan("broadcast", x, None, copies, root)
    for at, tensor in enumerate(tensors):
        if at != index:
            plan.steps.append(_hand_out(x, [target(tensor, copies)]))
    return [plan]


def _gather_lists(group: "Calls", lists: Sequence[Any], xs: Sequence[Any]) -> list[Plan]:
    """`lists` has, for each rank, an array for each of `xs`."""
    plans = []
    for positions in _by_dtype(xs):
        x = xs[positions[0]] if len(positions) == 1 else np.concatenate([xs[i] for i in positions])
        whole = np.empty(group.size * len(x), x.dtype)
        plans.append(Plan("all_gather", x, whole, []))
        plans[-1].steps.append(_hand_out(whole, [row[at] for row in lists for at in positions]))
    return plans


def allgather(group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any) -> list[Plan]:
    inputs = _alike(inputs)
    xs, count = [source(tensor) for tensor in inputs], len(inputs)
    if len(outputs) != count:
        raise InvalidArgument(f"{count} inputs need as many lists of outputs; got {len(outputs)}")
    own = group.rank if count == 1 else None
    even = all([_check_list(each, count * group.size, inputs[0], own) for each in outputs])  # noqa: C419
    copies: list[Any] = []
    first, *others = ([target(tensor, copies) for tensor in each] for each in outputs)
    if not even:
        return [uneven.exchange(group, "all_gather", xs * group.size, first, copies)]
    lists = [first[rank * count : (rank + 1) * count] for rank in range(group.size)]
    (plan,) = _ending_with(_gather_lists(group, lists, xs), copies)
    plan.steps += [_hand_out(plan.out, other) for other in others]
    return [plan]


def allgather_coalesced(group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any) -> list[Plan]:
    if any(len(of_rank) != len(inputs) for of_rank in outputs):
        raise InvalidArgument(f"each rank's list needs {len(inputs)} tensors, as the inputs' has")
    for index, tensor in enumerate(inputs):
        _check_list([of_rank[index] for of_rank in outputs], group.size, tensor)
    copies: list[Any] = []
    lists = [[target(tensor, copies) for tensor in of_rank] for of_rank in outputs]
    return _ending_with(_gather_lists(group, lists, [source(x) for x in inputs]), copies)


def all_gather_single(group: "Calls", output: Any, input: Any, opts: Any) -> list[Plan]:
    copies: list[Any] = []
    out = target(output, copies)
    return [Plan("all_gather", apart(source(input), out, group.rank), out, copies)]


def _rows_for(group: "Calls", x: Any, output: Any, copies: list[Any]) -> Any:
    out = target(output, copies)
    if out.dtype != x.dtype or len(out) != group.size * len(x):
        wanted = f"{group.size * len(x)} elements of {x.dtype}"
        raise InvalidArgument(f"the output needs {wanted}; it has {len(out)} of {out.dtype}")
    return _rows(out, group.size)


def all_gather_single_coalesced(
    group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any
) -> list[Plan]:
    if len(inputs) == 1:
        return all_gather_single(group, only(outputs), inputs[0], opts)
    copies: list[Any] = []
    xs = [source(tensor) for tensor in inputs]
    rows = [_rows_for(group, x, output, copies) for x, output in zip(xs, outputs, strict=True)]
    return _ending_with(_gather_lists(group, list(zip(*rows, strict=True)), xs), copies)


def _gather(group: "Calls", x: Any, rows: Any, copies: list[Any], root: int) -> list[Plan]:
    if x.nbytes >= _DIRECT_BYTES:
        return [uneven.with_root(group, "gather", x, rows, copies, root)]
    plan = Plan("gather", x, None, copies, root)
    if root == group.rank:
        plan.out = np.empty(group.size * len(x), x.dtype)
        plan.steps.append(_hand_out(plan.out, rows))
    return [plan]


def gather(group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any) -> list[Plan]:
    tensor, root = only(inputs), opts.rootRank
    copies: list[Any] = []
    rows = []
    if root == group.rank:
        _check_list(only(outputs), group.size, tensor)
        rows = [target(each, copies) for each in only(outputs)]
    return _gather(group, source(tensor), rows, copies, root)


def gather_single(group: "Calls", output: Any, input: Any, opts: Any) -> list[Plan]:
    x, root = source(input), opts.rootRank
    copies: list[Any] = []
    rows = list(_rows_for(group, x, output, copies)) if root == group.rank else []
    return _gather(group, x, rows, copies, root)


def scatter(group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any) -> list[Plan]:
    tensor, root = only(outputs), opts.rootRank
    copies: list[Any] = []
    out, rows = target(tensor, copies), []
    if root == group.rank:
        _check_list(only(inputs), group.size, tensor)
        rows = [source(each) for each in only(inputs)]
    if out.nbytes >= _DIRECT_BYTES:
        return [uneven.with_root(group, "scatter", out, rows, copies, root)]
    x = _rows(np.concatenate(rows), group.size) if rows else None
    return [Plan("scatter", x, out, copies, root)]


def alltoall(group: "Calls", outputs: Tensors, inputs: Tensors, opts: Any) -> list[Plan]:
    if len(outputs) != group.size or len(inputs) != group.size:
        raise InvalidArgument(f"both lists need a tensor for each of {group.size} ranks")
    if len({tensor.dtype for tensor in (*outputs, *inputs)}) > 1:
        raise InvalidArgument("the tensors of both lists need one dtype")
    copies: list[Any] = []
    outs = [target(tensor, copies) for tensor in outputs]
    return [uneven.exchange(group, "all_to_all", [source(x) for x in inputs], outs, copies)]


def _split(tensor: Any, array: Any, sizes: Sequence[int], size: int) -> list[Any]:
    """The parts of a tensor's array, along its first dimension."""
    if not sizes:
        return list(_rows(array, size))
    length = tensor.shape[0] if tensor.dim() else 0
    if not tensor.dim() or len(sizes) != size or sum(sizes) != length or min(sizes) < 0:
        raise InvalidArgument(
            f"split sizes {list(sizes)} don't cut a tensor of shape {tuple(tensor.shape)} in {size}"
        )
    parts, start, width = [], 0, len(array) // max(length, 1)
    for count in sizes:
        parts.append(array[start * width : (start + count) * width])
        start += count
    return parts


def all_to_all_single(
    group: "Calls",
    output: Any,
    input: Any,
    output_sizes: Sequence[int],
    input_sizes: Sequence[int],
    opts: Any,
) -> list[Plan]:
    """A rank can't tell from its own sizes whether the others' are even, so all go one way."""
    if output.dtype != input.dtype:
        raise InvalidArgument(f"the output is {output.dtype}, and the input {input.dtype}")
    copies: list[Any] = []
    out = target(output, copies)
    sends = _split(input, apart(source(input), out), input_sizes, group.size)
    recvs = _split(output, out, output_sizes, group.size)
    return [uneven.exchange(group, "all_to_all", sends, recvs, copies)]
