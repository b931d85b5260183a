# cython: boundscheck=False, wraparound=False
"""How a container's leaves travel: small ones together in buckets, and each large one alone.

A plan depends only on what the signature holds, so ranks whose calls match have the same one.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from span cimport Layout, Piece, Span, copy_strided

from anycomm._containers.leaves cimport Leaves
from anycomm._core.arguments cimport shape_of
from anycomm._core.buffer cimport RELEASE_GIL_BYTES, UINT8, Buffer, allocate, part
from anycomm._core.call_log cimport Call, mix, new_call
from anycomm._core.operations cimport Operation
from anycomm._core.staging cimport HOST_MEMORY, Memory
from anycomm._core.view cimport Array

from anycomm._dtypes import ALL_DTYPES

cdef enum:
    LARGE_LEAVES_IN_BUCKET = 8  # a bucket is as long as so many of the shortest large leaves
    CACHED_PLANS = 128

cdef dict plans = {}  # a cache, the oldest first; any thread may fill it, under the GIL


@cython.final
cdef class Round:
    """The leaves that travel in one collective or message, end to end."""

    def __dealloc__(self):
        free(self.positions)

    cdef object where(self, Leaves leaves, bint takes_strided, bint has_rows, Span *span):
        """Describe the leaves where they lie, and give the span's holder; None if they need a
        bucket. Each rank answers for itself, since the bytes that travel are the same."""
        span[0] = leaves.arrays[self.first].span
        if self.count == 1:
            return leaves.holders[self.first] if takes_strided or span.layout == NULL else None
        if has_rows or not takes_strided:
            return None
        cdef Buffer table = allocate(sizeof(Layout) + self.count * sizeof(Piece))
        cdef Layout *layout = <Layout *>table.data
        cdef Piece *pieces = <Piece *>&layout[1]
        cdef Span *own
        cdef size_t end = 0
        cdef int index
        for index in range(self.count):
            own = &leaves.arrays[self.positions[index]].span
            if own.layout != NULL:
                return None
            end += own.nbytes
            pieces[index] = Piece(own.data, end)
        layout[0] = Layout(0, 1, NULL, NULL, pieces, self.count)
        span.nbytes, span.layout = end, layout
        return table, leaves

    cdef int copy(self, Leaves leaves, Buffer bucket, Memory memory, bint packing) except -1:
        """Fill the bucket, or else empty it. It has a row for each that the leaves have."""
        cdef Py_ssize_t rows = bucket.nbytes // self.nbytes
        if memory is not HOST_MEMORY:
            return copy_on_device(self, leaves, bucket, rows, memory, packing)
        if bucket.nbytes < RELEASE_GIL_BYTES:
            copy_on_host(self, leaves, bucket.data, rows, packing)
        else:
            with nogil:
                copy_on_host(self, leaves, bucket.data, rows, packing)
        return 0


@cython.cdivision(True)
cdef void copy_on_host(
    Round round, Leaves leaves, char *flat, size_t rows, bint packing
) noexcept nogil:
    cdef size_t row, nbytes
    cdef int index
    cdef Span *span
    for row in range(rows):
        for index in range(round.count):
            span = &leaves.arrays[round.positions[index]].span
            nbytes = span.nbytes if rows == 1 else span.nbytes // rows
            if span.layout != NULL:
                copy_strided(flat, span, row * nbytes, nbytes, packing)
            elif packing:
                memcpy(flat, span.data + row * nbytes, nbytes)
            else:
                memcpy(span.data + row * nbytes, flat, nbytes)
            flat += nbytes


cdef int copy_on_device(
    Round round, Leaves leaves, Buffer bucket, Py_ssize_t rows, Memory memory, bint packing
) except -1:
    cdef Py_ssize_t row, nbytes, offset = 0
    cdef int index
    for row in range(rows):
        for index in range(round.count):
            data = leaves.buffer_at(round.positions[index])
            nbytes = data.nbytes // rows
            own, flat = part(data, row * nbytes, nbytes, UINT8), part(bucket, offset, nbytes, UINT8)
            memory.copy(flat if packing else own, own if packing else flat)
            offset += nbytes
    return 0


cdef Round new_round(Leaves leaves, list positions, int code):
    cdef Round round = Round.__new__(Round)
    round.positions = <int *>malloc(len(positions) * sizeof(int))
    if round.positions == NULL:
        raise MemoryError
    for position in positions:
        round.positions[round.count] = position
        round.nbytes += leaves.arrays[round.positions[round.count]].span.nbytes
        round.count += 1
    round.first, round.code = round.positions[0], code
    return round


@cython.final
cdef class Plan:
    """A reduction has buckets for each dtype, and takes tied leaves once. Data that is only moved
    is bytes, and there each rank may tie what it likes."""

    def __init__(self, Leaves leaves, uint64_t signature, Py_ssize_t large_bytes, bint reducing):
        cdef list groups = []      # each round's positions and dtype
        cdef dict open_buckets = {}, room = {}
        cdef set lengths = set()
        cdef Array *array
        cdef Py_ssize_t nbytes
        cdef int position, code, tie
        cdef Round round
        self.structure, self.signature = leaves.tree.structure, signature
        self.leaves, self.dtypes = [], {}
        for position in range(leaves.count):
            array, tie = &leaves.arrays[position], leaves.ties[position] if reducing else position
            nbytes, code = array.span.nbytes, array.code if reducing else UINT8
            self.leaves.append((array.code, shape_of(array.ndim, array.dims), tie))
            self.dtypes.setdefault(array.code, position)
            if tie != position or not nbytes:
                continue
            if nbytes >= large_bytes:
                groups.append(([position], code))
                self.has_twins |= nbytes in lengths
                lengths.add(nbytes)
                continue
            if room.get(code, 0) < nbytes:
                open_buckets[code], room[code] = [], LARGE_LEAVES_IN_BUCKET * large_bytes
                groups.append((open_buckets[code], code))
            open_buckets[code].append(position)
            room[code] -= nbytes
        self.rounds = [new_round(leaves, positions, code) for positions, code in groups]
        for round in self.rounds:
            self.nbytes += round.nbytes
            self.bucket_bytes = max(self.bucket_bytes, round.nbytes if round.count > 1 else 0)

    cdef Call new_call(self, Operation op, int reduction, int root, int peer):
        cdef Call call = new_call(op, -1, -1, NULL, reduction, root, peer)
        call.signature, call.contents = mix(call.signature, self.signature) | 1, self
        return call

    # What a Call says of its contents

    def __str__(self):
        count = len(self.leaves)
        return f"{self.structure.type_name} of {count} {'leaf' if count == 1 else 'leaves'}"

    def outline(self):
        texts = []
        for position, (code, shape, tie) in enumerate(self.leaves):
            tied = "" if tie == position else f" tied to {self.structure.place(tie)}"
            texts.append(f"{ALL_DTYPES[code]}{list(shape)}{tied}")
        return self.structure.outline(texts)


cdef Plan plan_for(Leaves leaves, Py_ssize_t large_bytes, bint reducing):
    """`large_bytes` is the length from which a leaf travels alone."""
    structure = leaves.tree.structure
    cdef uint64_t signature = structure.signature, tie
    cdef Array *array
    cdef int position, axis
    for position in range(leaves.count):
        array, tie = &leaves.arrays[position], leaves.ties[position] if reducing else position
        signature = mix(signature, array.code | array.ndim << 8 | tie << 16)
        for axis in range(array.ndim):
            signature = mix(signature, array.dims[axis])
    key = structure, signature, large_bytes, reducing
    plan = plans.get(key)
    if plan is None:
        plan = plans[key] = Plan(leaves, signature, large_bytes, reducing)
        if len(plans) > CACHED_PLANS:
            del plans[next(iter(plans))]
    return <Plan>plan
