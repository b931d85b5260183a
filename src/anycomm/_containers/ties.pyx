# cython: boundscheck=False, wraparound=False
"""Finds the arrays that stand twice in a container, and refuses any other overlap with a result."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from anycomm._containers.leaves cimport Leaves
from anycomm._core.arguments cimport bounds, has_shape, overlap, overlap_error
from anycomm._core.buffer cimport Buffer, allocate
from anycomm._core.view cimport Array

cnp.import_array()

cdef enum:
    FEW_LEAVES = 32  # so many are sorted in less time than a call into NumPy takes

# A leaf. Those that are the very same array make a class, which one of them leads.
cdef struct Extent:
    Array *array
    int64_t low, high
    int argument, position
    Extent *leader
    # Of a leader's class.
    Extent *writer    # one that is written, if any
    Extent *earliest  # the first in the argument that is being looked at
    int members


cdef bint is_same(Array *a, Array *b) noexcept:
    if not (
        a.span.data == b.span.data and a.code == b.code and a.device == b.device
        and has_shape(a, b.ndim, b.dims)
    ):
        return False
    if a.span.layout == NULL or b.span.layout == NULL:
        return a.span.layout == b.span.layout
    return not memcmp(a.strides, b.strides, a.ndim * sizeof(int64_t))


cdef object refusal(list arguments, Extent *a, Extent *b):
    if b < a:
        a, b = b, a
    first, second = <Leaves>arguments[a.argument], <Leaves>arguments[b.argument]
    return overlap_error(first.name_of(a.position), second.name_of(b.position))


cdef int find_ties(list arguments, bint paired) except -1:
    """Fill in each argument's `ties`. `paired`: they are a collective's input and its result, whose
    leaves at one position have been checked against each other."""
    cdef Leaves leaves
    cdef cnp.npy_intp count = 0
    for leaves in arguments:
        count += leaves.count
    if count < 2:
        return 0
    cdef Buffer memory = allocate(count * (sizeof(Extent) + sizeof(cnp.npy_intp)))
    cdef Extent *extents = <Extent *>memory.data
    cdef Extent *extent = extents
    cdef int argument, position
    for argument, leaves in enumerate(arguments):
        for position in range(leaves.count):
            extent.array = &leaves.arrays[position]
            extent.argument, extent.position = argument, position
            extent.low, extent.high = bounds(extent.array)
            if not extent.array.span.nbytes:
                extent.low = extent.high = 0
            extent.leader, extent.earliest, extent.members = extent, NULL, 1
            extent.writer = extent if leaves.written else NULL
            extent += 1
    cdef cnp.npy_intp *order = <cnp.npy_intp *>extent
    sort_by_address(extents, order, count)
    cdef Py_ssize_t leaders = form_classes(extents, order, count)
    check_classes_apart(arguments, extents, order, leaders, paired)
    if leaders < count:
        for position in range(count):
            tie(arguments, extents, &extents[position], paired)
    return 0


cdef int sort_by_address(Extent *extents, cnp.npy_intp *order, cnp.npy_intp count) except -1:
    cdef cnp.npy_intp at, place
    if count <= FEW_LEAVES:
        for at in range(count):
            place = at
            while place and extents[order[place - 1]].low > extents[at].low:
                order[place], place = order[place - 1], place - 1
            order[place] = at
        return 0
    cdef cnp.ndarray lows = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    for at in range(count):
        (<int64_t *>cnp.PyArray_DATA(lows))[at] = extents[at].low
    cdef cnp.ndarray found = cnp.PyArray_ArgSort(lows, 0, cnp.NPY_QUICKSORT)
    memcpy(order, cnp.PyArray_DATA(found), count * sizeof(cnp.npy_intp))
    return 0


cdef Py_ssize_t form_classes(Extent *extents, cnp.npy_intp *order, Py_ssize_t count) noexcept:
    """Leaves only the leaders in `order`, and gives their number. Empty arrays are in no class."""
    cdef Py_ssize_t at, back, leaders = 0
    cdef Extent *extent
    cdef Extent *leader
    for at in range(count):
        extent, back = &extents[order[at]], leaders - 1
        if not extent.high:
            continue
        while back >= 0 and extents[order[back]].low == extent.low:
            leader, back = &extents[order[back]], back - 1
            if is_same(leader.array, extent.array):
                extent.leader, leader.members = leader, leader.members + 1
                leader.writer = leader.writer if leader.writer != NULL else extent.writer
                break
        else:
            order[leaders] = order[at]
            leaders += 1
    return leaders


cdef int check_classes_apart(
    list arguments, Extent *extents, cnp.npy_intp *order, Py_ssize_t count, bint paired
) except -1:
    cdef Py_ssize_t at, later
    cdef Extent *a
    cdef Extent *b
    for at in range(count):
        a = &extents[order[at]]
        for later in range(at + 1, count):
            b = &extents[order[later]]
            if b.low >= a.high:
                break
            if a.writer == NULL and b.writer == NULL:
                continue
            if paired and a.position == b.position and a.members == b.members == 1:
                continue
            if overlap(a.array, b.array):
                raise refusal(arguments, a.writer if a.writer else a, b.writer if b.writer else b)
    return 0


cdef int tie(list arguments, Extent *extents, Extent *extent, bint paired) except -1:
    """Called for each leaf in turn. A result may be an input only in place, and may stand twice
    only where its input does."""
    cdef Leaves leaves = arguments[extent.argument]
    cdef Extent *leader = extent.leader
    cdef Extent *earliest = leader.earliest
    if earliest == NULL or earliest.argument != extent.argument:
        leader.earliest = extent
    elif not leaves.is_immutable(extent.position):  # JAX shares results as it pleases
        leaves.ties[extent.position] = earliest.position
    if earliest == NULL or leader.writer == NULL:
        return 0
    if not paired:
        if earliest.argument != extent.argument:
            raise refusal(arguments, earliest, extent)
    elif leaves.written:
        if extents[extent.position].leader != extents[earliest.position].leader:
            raise refusal(arguments, earliest, extent)
    return 0
