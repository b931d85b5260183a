cimport cython

# How the result's shape follows from the input's.
cdef enum ShapeRule:
    NO_ARRAY
    SAME_SHAPE
    SAME_ROWS      # the same shape, with a row for each rank
    STACKED        # a row for each rank, each shaped like the input
    ONE_ROW        # one row of an input that has a row for each rank

# The one way in which the input and the result may share memory.
cdef enum OverlapRule:
    APART
    IN_PLACE       # they are the same; this is also the default
    OWN_ROW        # the smaller is this rank's row of the larger

# The ranks that have an input, or a result.
cdef enum Ranks:
    EVERY_RANK
    ROOT
    NOT_ROOT

cdef enum:
    NATIVE_COUNT = 9


@cython.final
cdef class Operation:
    cdef readonly str name
    cdef int index, signature
    cdef ShapeRule shape
    cdef OverlapRule overlap
    cdef Ranks inputs, results
    cdef bint rooted, reducing, sending, takes_containers


cdef Operation BARRIER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL
cdef Operation ALL_REDUCE, REDUCE, REDUCE_SCATTER
cdef Operation SEND, RECV, SEND_OBJECT, RECV_OBJECT
cdef Operation ALL_GATHER_V, ALL_TO_ALL_V
cdef Operation BROADCAST_OBJECT, ALL_GATHER_OBJECT, GATHER_OBJECT, SCATTER_OBJECT, SPLIT
cdef Operation REBUILD, PROBE
cdef dict OPERATIONS


cdef inline bint includes(Ranks ranks, int rank, int root) noexcept:
    return ranks == EVERY_RANK or (rank == root) == (ranks == ROOT)


cdef inline size_t largest_buffer(Operation op, size_t x, size_t out, int size) noexcept:
    """The bytes in the call's largest buffer on any rank, given this rank's (0 if none)."""
    if op.shape == STACKED:
        return x * size
    return out * size if op.shape == ONE_ROW else max(x, out)
