"""Checks a call's arguments, before anything is sent. A `name` is only used to word an error."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from anycomm._core.buffer cimport DTYPE_COUNT, ITEMSIZE
from anycomm._core.operations cimport (
    APART, IN_PLACE, ONE_ROW, SAME_ROWS, SCATTER, STACKED, Operation,
)
from anycomm._core.view cimport MOST_DIMS, View, empty, read

import numbers
import operator

import numpy as np

from anycomm._device import CPU as _CPU
from anycomm._dtypes import DTYPES, REDUCTIONS, reductions_of
from anycomm._errors import is_interruption

cnp.import_array()

cdef object CPU = _CPU
cdef dict REDUCTION_CODES = {name: code for code, name in enumerate(REDUCTIONS)}
# For each dtype, a bit for each reduction that it takes.
cdef int[DTYPE_COUNT] REDUCIBLE = [
    sum([1 << REDUCTION_CODES[name] for name in reductions_of(dtype)]) for dtype in DTYPES
]


cdef double seconds_of(object timeout) except -1:
    """0 stands for None."""
    if timeout is None:
        return 0
    if type(timeout) is not float and type(timeout) is not int:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout is a number of seconds, or None; got {timeout!r}")
    cdef double seconds = timeout
    if not seconds > 0:
        raise ValueError(f"timeout must be positive, or math.inf for none; got {timeout!r}")
    return seconds


def check_timeout(timeout):
    seconds_of(timeout)


cdef int rank_of(object rank, object name, int size) except -1:
    if type(rank) is not int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} is a rank, an integer from 0 to {size - 1}; got {rank!r}")
        rank = operator.index(rank)
    if not 0 <= rank < size:
        raise ValueError(f"{name}={rank} is not a rank of this communicator: use 0 to {size - 1}")
    return rank


cdef int reduction_of(object op, int code) except -1:
    found = REDUCTION_CODES.get(op) if isinstance(op, str) else None
    if found is None:
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f"op is one of {', '.join(map(repr, REDUCTIONS))}; got {op!r}")
    cdef int reduction = found
    if not REDUCIBLE[code] >> reduction & 1:
        dtype = DTYPES[code]
        raise ValueError(f"{dtype} has no {op!r}; it takes {', '.join(reductions_of(dtype))}")
    return reduction


cdef object items_of(object items, str name, int size):
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name} is a list with an item for each rank; got {type(items).__name__}")
    if len(items) != size:
        raise ValueError(f"{name} needs {size} items, one for each rank; got {len(items)}")
    return items


cdef View source_of(object array, object name, object device):
    """An array that the call reads. `device` is the communicator's."""
    cdef View view
    try:
        view = read(array)
    except (TypeError, BufferError, RuntimeError) as error:
        if is_interruption(error):
            raise
        raise TypeError(f"{name}: {error}") from None
    if view.device is not CPU and device is not CPU and view.device != device:
        raise ValueError(
            f"{name} is on {view.device}, but this communicator is on {device}; move it there"
        )
    return view


cdef View target_of(object array, object name, object device):
    """An array that the call writes."""
    cdef View view = source_of(array, name, device)
    if view.readonly:
        raise ValueError(f"{name} is read-only, but the result goes there; pass a writable array")
    if not view.contiguous and overlaps_itself(view):
        raise ValueError(f"{name} has elements that share memory, as a broadcast array has")
    return view


# Shapes

cdef int check_rows(View x, int size) except -1:
    if not x.ndim or x.dims[0] != size:
        raise ValueError(f"x needs a row for each rank, shape ({size}, ...); got {x.shape}")
    return 0


cdef inline bint has_shape(View view, int ndim, int64_t *dims) noexcept:
    cdef int axis
    if view.ndim != ndim:
        return False
    for axis in range(ndim):
        if view.dims[axis] != dims[axis]:
            return False
    return True


cdef View result_of(Operation op, View x, object out, int rank, int size, object device):
    """The array that the result goes to: `out`, held to the operation's rules, or a new one."""
    cdef int64_t[MOST_DIMS + 1] dims
    cdef int added = op.shape == STACKED, dropped = op.shape == ONE_ROW, axis
    cdef int ndim = x.ndim + added - dropped
    dims[0] = size
    for axis in range(dropped, x.ndim):
        dims[axis + added - dropped] = x.dims[axis]
    if out is None and op is not SCATTER:  # where the other ranks have no input to go by
        return empty(x.kind.adapter, ndim, dims, x.code, x.device)
    cdef View target = target_of(out, "out", device)
    if target.code != x.code:
        raise TypeError(f"out has dtype {target.dtype}, but the result is {x.dtype}")
    if not has_shape(target, ndim, dims):
        check_concatenated(target, ndim, dims, op.shape in (STACKED, SAME_ROWS) and ndim > 1)
    if overlap(x, target) and not (
        op.overlap != APART and (
            is_row(x, target, 0, 1) if op.overlap == IN_PLACE
            else is_row(target, x, rank, size) if dropped
            else is_row(x, target, rank, size)
        )
    ):
        raise overlap_error("x", "out")
    return target


cdef int check_concatenated(View out, int ndim, int64_t *dims, bint allowed) except -1:
    """`out` lacks the result's shape, so it must have the rows end to end, as torch does."""
    cdef int64_t[MOST_DIMS + 1] joined
    cdef int axis
    if allowed:
        for axis in range(1, ndim):
            joined[axis - 1] = dims[axis]
        joined[0] *= dims[0]
        if has_shape(out, ndim - 1, joined):
            return 0
    shape = tuple([dims[axis] for axis in range(ndim)])
    either = ""
    if allowed:
        either = f" (or {tuple([joined[axis] for axis in range(ndim - 1)])}, concatenated)"
    raise ValueError(f"out has shape {out.shape}, but the result's is {shape}{either}")


# Overlap

cdef object overlap_error(a, b):
    return ValueError(
        f"{a} and {b} overlap in memory; copy one of them. The in-place forms are "
        "out=x in a reduction, x=out[rank] in all_gather and out=x[rank] in reduce_scatter"
    )


cdef bint overlaps_itself(View view) noexcept:
    """Whether some axis steps by less than the extent of the axes with smaller steps."""
    cdef int axis, inner
    cdef int64_t extent, step
    for axis in range(view.ndim):
        extent, step = ITEMSIZE[view.code], llabs(view.strides[axis])
        for inner in range(view.ndim):
            if inner != axis and llabs(view.strides[inner]) <= step:
                extent += llabs(view.strides[inner]) * (view.dims[inner] - 1)
        if view.dims[axis] > 1 and step < extent:
            return True
    return False


cdef inline (int64_t, int64_t) bounds(View view) noexcept:
    cdef int64_t low = <int64_t>view.data, high = low + ITEMSIZE[view.code], reach
    cdef int axis
    if view.contiguous:
        return low, low + view.nbytes
    for axis in range(view.ndim):
        reach = view.strides[axis] * (view.dims[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


cdef object layout_of(View view):
    """An array with the view's addresses. Its memory may be a device's, and is never read."""
    return cnp.PyArray_New(
        cnp.ndarray, view.ndim, <cnp.npy_intp *>view.dims, cnp.NPY_VOID,
        <cnp.npy_intp *>view.strides, view.data, ITEMSIZE[view.code], 0, None,
    )


cdef inline bint overlap(View a, View b) except -1:
    cdef int64_t a_low, a_high, b_low, b_high
    a_low, a_high = bounds(a)
    b_low, b_high = bounds(b)
    if a_high <= b_low or b_high <= a_low or not a.nbytes or not b.nbytes or a.device != b.device:
        return False
    return (a.contiguous and b.contiguous) or np.shares_memory(layout_of(a), layout_of(b))


cdef bint is_row(View part, View whole, int index, int count) except -1:
    """Whether `part` is exactly the index-th of `count` equal parts of `whole`."""
    if part.contiguous and whole.contiguous:
        return part.data == whole.data + index * part.nbytes
    cdef int64_t height = whole.dims[0] // count if whole.ndim else 1
    if part.data != whole.data + (index * height * whole.strides[0] if index else 0):
        return False
    return long_axes(part, part.dims[0] if part.ndim else 1) == long_axes(whole, height)


cdef list long_axes(View view, int64_t height):
    """The length and stride of each axis longer than 1, with the first cut to `height`."""
    lengths = [height, *view.shape[1:]]
    return [(lengths[axis], view.strides[axis]) for axis in range(view.ndim) if lengths[axis] > 1]


cdef int check_apart(list views, list names, int first_target) except -1:
    """No array from `first_target` on, which are written, overlaps any other."""
    cdef int a, b, count = len(views)
    if count <= 8:
        for b in range(first_target, count):
            for a in range(b):
                if overlap(views[a], views[b]):
                    raise overlap_error(names[a], names[b])
        return 0
    spans = sorted([(bounds(views[a]), a) for a in range(count)])
    for at, ((_, high), a) in enumerate(spans):
        for later in range(at + 1, count):
            (low, _), b = spans[later]
            if low >= high:
                break
            if max(a, b) >= first_target and overlap(views[a], views[b]):
                raise overlap_error(names[a], names[b])
    return 0
