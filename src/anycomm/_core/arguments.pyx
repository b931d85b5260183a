"""Checks a call's arguments, before anything is sent. A `name` is only used to word an error."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongAndOverflow
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from anycomm._core.buffer cimport DTYPE_COUNT, ITEMSIZE
from dlpack cimport DLExchange
from anycomm._core.foreign cimport says_read_only
from anycomm._core.operations cimport (
    APART, IN_PLACE, ONE_ROW, SAME_ROWS, SCATTER, STACKED, Operation,
)
from anycomm._core.view cimport (
    MOST_DIMS, Array, View, describe_plain, empty_like, given_layout, read,
)

import numbers
import operator

import numpy as np

from anycomm._device import CPU as _CPU
from anycomm._dtypes import (
    ALL_DTYPES as DTYPES, ALL_REDUCTIONS, FLOAT8, REDUCTIONS, Bitwise, reductions_of,
)
from anycomm._errors import is_interruption

cnp.import_array()

cdef object CPU = _CPU, SUM = REDUCTIONS[0]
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
    cdef int overflow
    if type(rank) is not int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} is a rank, an integer from 0 to {size - 1}; got {rank!r}")
        rank = operator.index(rank)
    cdef long number = PyLong_AsLongAndOverflow(rank, &overflow)  # -1 if it is too long
    if not 0 <= number < size:
        raise ValueError(f"{name}={rank} is not a rank of this communicator: use 0 to {size - 1}")
    return number


cdef int reduction_of(object op, int code) except -1:
    found = 0 if op is SUM else REDUCTION_CODES.get(op) if isinstance(op, str) else None
    if found is None:
        if type(op) is Bitwise:
            return ALL_REDUCTIONS.index(op)
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f"op is one of {', '.join(map(repr, REDUCTIONS))}; got {op!r}")
    cdef int reduction = found
    if not REDUCIBLE[code] >> reduction & 1:
        dtype = DTYPES[code]
        if dtype in FLOAT8:
            raise ValueError(f"{dtype} can be moved but not reduced; convert it to a wider float")
        raise ValueError(f"{dtype} has no {op!r}; it takes {', '.join(reductions_of(dtype))}")
    return reduction


cdef object items_of(object items, str name, int size):
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name} is a list with an item for each rank; got {type(items).__name__}")
    if len(items) != size:
        raise ValueError(f"{name} needs {size} items, one for each rank; got {len(items)}")
    return items


cdef str item_name(list names, Py_ssize_t index):
    """`names` starts with a pattern, and keeps the names made from it, since few are ever shown."""
    while len(names) <= index + 1:
        names.append(names[0].format(len(names) - 1))
    return <str>names[index + 1]


cdef object source_of(object array, object name, object device, Array *found):
    """Describe an array that the call reads; give its holder. `device` is the communicator's."""
    if describe_plain(array, found):
        return array
    cdef View view = checked_view(array, name, device)
    view.describe(found)
    return view


cdef inline View checked_view(object array, object name, object device):
    cdef View view
    try:
        view = read(array)
    except (TypeError, BufferError, RuntimeError) as error:
        if is_interruption(error):
            raise
        raise TypeError(f"{name}: {error}") from None
    if view.device is not CPU and device is not CPU and view.device is not device:
        raise ValueError(
            f"{name} is on {view.device}, but this communicator is on {device}; move it there"
        )
    return view


cdef object target_of(object array, object name, object device, Array *found):
    """The same for an array that the call writes. For an immutable one it describes a new array."""
    if describe_plain(array, found):
        if found.readonly:
            raise read_only_error(array, name)
        return array
    cdef View view = checked_view(array, name, device)
    view.describe(found)
    if view.kind.freeze is not None:
        return empty_like(view, view.ndim, view.dims, found)
    # A plugin has claimed any array on a device, so its capsule's flags are its last word.
    cdef bint flagged = view.device is not CPU and view.kind.exchange == NULL and not (
        view.unflagged or view.stands_in
    )
    if view.readonly or view.kind.ask_before_writing and not flagged and says_read_only(
        array, <DLExchange *>view.kind.exchange, view.unflagged and view.device is CPU
    ):
        raise read_only_error(array, name)
    if overlaps_itself(given_layout(view) if view.stands_in else view):
        raise ValueError(f"{name} has elements that share memory, as a broadcast array has")
    return view


cdef object read_only_error(object array, object name):
    return ValueError(
        f"{name} is read-only, but the result goes there; pass a writable array, such as a "
        f"numpy.array() copy of this {type(array).__name__}, or in a reduction pass one as out="
    )


# Shapes

cdef tuple shape_of(int ndim, int64_t *dims):
    return tuple([dims[axis] for axis in range(ndim)])


cdef int check_rows(Array *x, int size) except -1:
    if not x.ndim or x.dims[0] != size:
        shape = shape_of(x.ndim, x.dims)
        raise ValueError(f"x needs a row for each rank, shape ({size}, ...); got {shape}")
    return 0


cdef bint has_shape(Array *array, int ndim, int64_t *dims) noexcept:
    cdef int axis
    if array.ndim != ndim:
        return False
    for axis in range(ndim):
        if array.dims[axis] != dims[axis]:
            return False
    return True


cdef object result_of(
    Operation op, Array *x, object holder, object out, int rank, int size, object device,
    Array *found,
):
    """As `target_of`, for `out`, held to the operation's rules, or for a new array like `x`."""
    cdef int64_t[MOST_DIMS + 1] dims
    if out is None and op is not SCATTER:  # where the other ranks have no input to go by
        return empty_like(holder, result_shape(op, x, size, dims), dims, found)
    target = target_of(out, "out", device, found)
    check_result(op, x, found, rank, size, "x", "out")
    return target


cdef inline int result_shape(Operation op, Array *x, int size, int64_t *dims) noexcept:
    """Fills `dims`, and gives their number."""
    cdef int added = op.shape == STACKED, dropped = op.shape == ONE_ROW, axis
    dims[0] = size
    for axis in range(dropped, x.ndim):
        dims[axis + added - dropped] = x.dims[axis]
    return x.ndim + added - dropped


cdef int check_result(
    Operation op, Array *x, Array *out, int rank, int size, object x_name, object name
) except -1:
    """Hold `out` to the operation's rules for its dtype, its shape, and its overlap with `x`."""
    cdef int64_t[MOST_DIMS + 1] dims
    cdef int ndim = result_shape(op, x, size, dims)
    if out.code != x.code:
        raise TypeError(f"{name} has dtype {DTYPES[out.code]}, but the result is {DTYPES[x.code]}")
    if not has_shape(out, ndim, dims):
        check_concatenated(out, name, ndim, dims, op.shape in (STACKED, SAME_ROWS) and ndim > 1)
    if overlap(x, out) and not (
        op.overlap != APART and (
            is_row(x, out, 0, 1) if op.overlap == IN_PLACE
            else is_row(out, x, rank, size) if op.shape == ONE_ROW
            else is_row(x, out, rank, size)
        )
    ):
        raise overlap_error(x_name, name)
    return 0


cdef int check_concatenated(Array *out, name, int ndim, int64_t *dims, bint allowed) except -1:
    """`out` lacks the result's shape, so it must have the rows end to end, as torch does."""
    cdef int64_t[MOST_DIMS + 1] joined
    cdef int axis
    if allowed:
        for axis in range(1, ndim):
            joined[axis - 1] = dims[axis]
        joined[0] *= dims[0]
        if has_shape(out, ndim - 1, joined):
            return 0
    either = f" (or {shape_of(ndim - 1, joined)}, concatenated)" if allowed else ""
    given, wanted = shape_of(out.ndim, out.dims), shape_of(ndim, dims)
    raise ValueError(f"{name} has shape {given}, but the result's is {wanted}{either}")


# Overlap

cdef object overlap_error(a, b):
    return ValueError(
        f"{a} and {b} overlap in memory; copy one of them. The in-place forms are "
        "out=x in a reduction, x=out[rank] in all_gather and out=x[rank] in reduce_scatter"
    )


cdef bint overlaps_itself(View array) noexcept:
    """Whether some axis steps by less than the extent of the axes with smaller steps."""
    cdef int axis, inner
    cdef int64_t extent, step
    if array.contiguous:
        return False
    for axis in range(array.ndim):
        extent, step = ITEMSIZE[array.code], llabs(array.strides[axis])
        for inner in range(array.ndim):
            if inner != axis and llabs(array.strides[inner]) <= step:
                extent += llabs(array.strides[inner]) * (array.dims[inner] - 1)
        if array.dims[axis] > 1 and step < extent:
            return True
    return False


cdef (int64_t, int64_t) bounds(Array *array) noexcept:
    cdef int64_t low = <int64_t>array.span.data, high = low + ITEMSIZE[array.code], reach
    cdef int axis
    if array.span.layout == NULL:
        return low, low + array.span.nbytes
    for axis in range(array.ndim):
        reach = array.strides[axis] * (array.dims[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


cdef object layout_of(Array *array):
    """An array with the same addresses. Its memory may be a device's, and is never read."""
    return cnp.PyArray_New(
        cnp.ndarray, array.ndim, <cnp.npy_intp *>array.dims, cnp.NPY_VOID,
        <cnp.npy_intp *>array.strides, array.span.data, ITEMSIZE[array.code], 0, None,
    )


cdef bint overlap(Array *a, Array *b) except -1:
    cdef int64_t a_low, a_high, b_low, b_high
    a_low, a_high = bounds(a)
    b_low, b_high = bounds(b)
    if a_high <= b_low or b_high <= a_low or a.device != b.device:
        return False
    if not a.span.nbytes or not b.span.nbytes:
        return False
    if a.span.layout == NULL and b.span.layout == NULL:
        return True
    return np.shares_memory(layout_of(a), layout_of(b))


cdef bint is_row(Array *part, Array *whole, int index, int count) except -1:
    """Whether `part` is exactly the index-th of `count` equal parts of `whole`."""
    if part.span.layout == NULL and whole.span.layout == NULL:
        return part.span.data == whole.span.data + index * part.span.nbytes
    cdef int64_t height = whole.dims[0] // count if whole.ndim else 1
    if part.span.data != whole.span.data + (index * height * whole.strides[0] if index else 0):
        return False
    return long_axes(part, part.dims[0] if part.ndim else 1) == long_axes(whole, height)


cdef list long_axes(Array *array, int64_t height):
    """The length and stride of each axis longer than 1, with the first cut to `height`."""
    lengths = [height, *shape_of(array.ndim, array.dims)[1:]]
    return [(lengths[axis], array.strides[axis]) for axis in range(array.ndim) if lengths[axis] > 1]


cdef object exchange_overlap_error(int a, int b, int sends):
    names = [f"sends[{at}]" if at < sends else f"recvs[{at - sends}]" for at in (a, b)]
    return overlap_error(names[0], names[1])


cdef int check_apart(Array *arrays, int count, int sends) except -1:
    """In an exchange, whose arrays start with its sends, no receive overlaps any other array."""
    cdef int a, b
    if count <= 8:
        for b in range(sends, count):
            for a in range(b):
                if overlap(&arrays[a], &arrays[b]):
                    raise exchange_overlap_error(a, b, sends)
        return 0
    spans = sorted([(bounds(&arrays[a]), a) for a in range(count)])
    for at, ((_, high), a) in enumerate(spans):
        for later in range(at + 1, count):
            (low, _), b = spans[later]
            if low >= high:
                break
            if max(a, b) >= sends and overlap(&arrays[a], &arrays[b]):
                raise exchange_overlap_error(a, b, sends)
    return 0
