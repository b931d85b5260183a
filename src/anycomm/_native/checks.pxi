# Whether arguments are ordinary enough for the compiled calls.

cdef inline object plain(object array, Span *span, bint writing):
    """What owns the memory of a contiguous, non-empty host array; None for anything else."""
    try:
        if cnp.PyArray_CheckExact(array):
            read_ndarray(array, span)
            owner = array
        else:
            owner = read(array, kind_of(array), span)
    except Exception:
        return None
    if owner is None or not span.contiguous or span.device_type != DL_CPU or not span.nbytes:
        return None
    return None if writing and span.readonly else owner


cdef inline int written(object array) except -1:
    cdef Kind kind
    if not cnp.PyArray_CheckExact(array):
        kind = kind_of(array)
        if kind.written is not None:
            kind.written(array)
    return 0


cdef inline bint same_dims(int64_t *a, int64_t *b, int count) noexcept:
    for axis in range(count):
        if a[axis] != b[axis]:
            return False
    return True


cdef inline bint alike(Span *a, Span *b) noexcept:
    return a.code == b.code and a.ndim == b.ndim and same_dims(a.shape, b.shape, a.ndim)


cdef inline bint stacks(Span *rows, Span *row, int size) noexcept:
    return (
        rows.code == row.code and rows.ndim == row.ndim + 1 and rows.shape[0] == size
        and same_dims(rows.shape + 1, row.shape, row.ndim)
    )


cdef inline bint concatenates(Span *rows, Span *row, int size) noexcept:
    return (
        rows.code == row.code and rows.ndim == row.ndim and row.ndim > 0
        and rows.shape[0] == size * row.shape[0]
        and same_dims(rows.shape + 1, row.shape + 1, row.ndim - 1)
    )


cdef inline bint apart(Span *a, Span *b) noexcept:
    return a.data + a.nbytes <= b.data or b.data + b.nbytes <= a.data


cdef inline bint apart_or_row(Span *rows, Span *row, int rank) noexcept:
    return apart(rows, row) or row.data == rows.data + rank * row.nbytes


cdef inline Buffer as_bytes(Span *span, owner):
    return host_buffer(span.data, span.nbytes, UINT8, owner)


cdef inline Buffer as_typed(Span *span, owner):
    return host_buffer(span.data, span.nbytes, span.code, owner)


cdef inline int reduction_of(op, int code) except -2:
    """The reduction's code, if a backend can be given it as it is; else -1."""
    found = 0 if op is SUM else REDUCTION_CODES.get(op) if type(op) is str else None
    if found is None or code == BOOL or code >= COMPLEX64:
        return -1
    return -1 if <int>found == AVG and code < FLOAT16 else <int>found


cdef inline int rank_of(rank, Line line) noexcept:
    return <int>rank if type(rank) is int and 0 <= rank < line.size else -1


cdef inline bint one_pair(pairs) noexcept:
    return (
        type(pairs) in (list, tuple) and len(pairs) == 1
        and type(pairs[0]) is tuple and len(pairs[0]) == 2
    )


cdef object stack_like(cnp.ndarray x, int size):
    cdef cnp.npy_intp[33] dims
    cdef int ndim = cnp.PyArray_NDIM(x)
    if ndim > 32 or cnp.PyArray_TYPE(x) > cnp.NPY_CDOUBLE:
        return None
    dims[0] = size
    for axis in range(ndim):
        dims[axis + 1] = cnp.PyArray_DIM(x, axis)
    return cnp.PyArray_EMPTY(ndim + 1, dims, cnp.PyArray_TYPE(x), 0)


cdef int is_simple(obj, int budget) except -2:
    """What is left of a budget of items, if `obj` is made of builtins alone; else -1."""
    kind = type(obj)
    if obj is None or kind is int or kind is float or kind is bool:
        return budget - 1
    if kind is str or kind is bytes:
        return budget - 1 if len(obj) < ROOM else -1
    budget -= 1
    if kind is dict:
        for key, item in (<dict>obj).items():
            if budget <= 0 or (budget := is_simple(key, budget)) <= 0:
                return -1
            budget = is_simple(item, budget)
    elif kind is list or kind is tuple:
        for item in obj:
            if budget <= 0:
                return -1
            budget = is_simple(item, budget)
    else:
        return -1
    return budget
