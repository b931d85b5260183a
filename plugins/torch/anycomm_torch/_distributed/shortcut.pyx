"""Takes an ordinary `torch.distributed.all_reduce` straight to the communicator.

torch's function and the options that it builds take several times as long as a small all_reduce.
"""

from torch._C import _has_torch_function_unary
from torch.distributed import ReduceOp, distributed_c10d

from anycomm_torch._distributed.tensors import lone_array
from anycomm_torch._options import REDUCE_OPS

cdef object SUM = ReduceOp.SUM, KIND = ReduceOp.RedOpType
# These mean the same to the communicator, whatever the real dtype.
cdef dict REDUCTIONS = {REDUCE_OPS[name]: name for name in ("sum", "prod", "min", "max")}
cdef dict c10d = vars(distributed_c10d)
cdef object has_torch_function = _has_torch_function_unary, array_of = lone_array
cdef object original = None, our_group = None


def all_reduce(tensor, op=SUM, group=None, async_op=False):
    world = c10d["_world"]
    chosen = getattr(world, "_default_pg", None) if group is None else group
    if type(chosen) is our_group and type(op) is KIND and not has_torch_function(tensor):
        reduction = "sum" if op is SUM else REDUCTIONS.get(op)
        x = array_of(tensor)
        if x is not None and reduction is not None and not world._pg_coalesce_state:
            return chosen._calls.plain_all_reduce(tensor, x, reduction, async_op)
    return original(tensor, op, group, async_op)


def install(group_class):
    """Inside the function that logs its errors, since torch.compile knows that one by identity."""
    global original, our_group
    logged = distributed_c10d.all_reduce
    for cell in getattr(logged, "__closure__", None) or ():
        inner = cell.cell_contents
        code = getattr(inner, "__code__", None)
        parameters = code and code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if original is None and parameters == ("tensor", "op", "group", "async_op"):
            original, our_group, cell.cell_contents = inner, group_class, all_reduce
