# cython: boundscheck=False, wraparound=False
"""The arrays in a container, held to the rules of a single one, and its result."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uintptr_t
from span cimport Span

from anycomm._containers.tree cimport Tree
from anycomm._core.arguments cimport check_result, result_of, source_of, target_of
from anycomm._core.buffer cimport (
    COMPLEX64, COMPLEX128, ITEMSIZE, UINT8, Buffer, buffer_of, dlpack_code, span_of,
)
from dlpack cimport DL_CPU, DLExchange, DLTensor
from anycomm._core.drivers cimport Driver
from anycomm._core.operations cimport Operation
from anycomm._core.results cimport deferred, resolve_each
from anycomm._core.staging cimport Staging
from anycomm._core.view cimport (
    MOST_DIMS, Array, ArrayKind, View, describe_plain, is_replacement, kind_of, to_write, view_in,
)

from anycomm._device import CPU as _CPU
from anycomm._outline import first_difference

cdef object CPU = _CPU
cdef uintptr_t BEYOND_OFFSETS = 1ULL << 36


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class LeafName:
    """A leaf's path, which is spelt out only for an error."""

    cdef Tree tree
    cdef int position

    def __str__(self):
        return f"{self.tree.name}{self.tree.structure.paths[self.position]}"


@cython.final
cdef class Leaves:
    """A tree's arrays in the order that all ranks share: a call's inputs, or else `written`."""

    def __dealloc__(self):
        PyMem_Free(self.arrays)

    cdef object name_of(self, int position):
        cdef LeafName name = LeafName.__new__(LeafName)
        name.tree, name.position = self.tree, position
        return name

    cdef View view_at(self, int position):
        """From now on the leaf has a View, and so strides."""
        cdef View view = view_in(self.holders[position])
        self.holders[position] = view
        view.describe(&self.arrays[position])
        return view

    cdef Buffer buffer_at(self, int position):
        return buffer_of(&self.arrays[position].span, self.holders[position], UINT8)

    cdef bint is_immutable(self, int position) noexcept:
        holder = self.holders[position]
        return type(holder) is View and (<View>holder).kind.freeze is not None

    cdef bint suits(self, Driver driver) noexcept:
        """Whether it needs no staging. Strided arrays need none, since they can be packed."""
        return self.ordinary and driver.addresses_host

    cdef list views(self):
        return [view_in(holder) for holder in self.holders]

    cdef int stage(self, Staging staging, list views, bint keep) except -1:
        """Put contiguous buffers in the backend's memory in place of the arrays."""
        cdef Buffer data
        cdef int position
        for position in range(self.count):
            if self.ties[position] != position:
                data = self.holders[self.ties[position]]
            elif self.written:
                data = staging.target(views[position], keep)
            else:
                data = staging.source(views[position])
            self.holders[position], self.arrays[position].span = data, span_of(data)
        return 0

    cdef object result(self):
        """The container itself or, if it has new arrays, a Deferred of one like it."""
        if self.described is not None:
            self.all_written(self.described)
        if not self.has_new:
            for holder in self.holders:
                to_write(holder)
            return self.tree.root
        self.tree.hold_still()
        return deferred(rebuild, (self.tree, [to_write(holder) for holder in self.holders]))


def rebuild(Tree tree, list by_position):
    cdef list values = [None] * len(by_position)
    cdef list order = tree.structure.order
    for position, value in enumerate(resolve_each(by_position)):
        values[<Py_ssize_t>order[position]] = value
    return tree.rebuild(values)


cdef Leaves new_leaves(Tree tree, bint written):
    cdef Leaves leaves = Leaves.__new__(Leaves)
    cdef int position, count = len(tree.leaves)
    leaves.arrays = <Array *>PyMem_Malloc(count * (sizeof(Array) + sizeof(int)))
    if leaves.arrays == NULL:
        raise MemoryError
    leaves.ties = <int *>(leaves.arrays + count)
    for position in range(count):
        leaves.ties[position] = position
    leaves.tree, leaves.count, leaves.written, leaves.ordinary = tree, count, written, True
    leaves.holders = [None] * count
    return leaves


cdef bint describe_exchanged(object array, ArrayKind kind, Array *found) except -1:
    """As `describe_plain`, for a contiguous host array that has DLPack's C interface."""
    cdef DLTensor tensor
    if kind.is_lazy is None:
        return False
    try:
        (<DLExchange *>kind.exchange).describe(<void *>array, &tensor)
    except (BufferError, RuntimeError, ValueError):
        return False
    cdef int code = dlpack_code(&tensor), axis
    cdef uintptr_t address = <uintptr_t>tensor.data + tensor.byte_offset
    cdef int64_t count = 1
    if (
        code < 0 or code in (COMPLEX64, COMPLEX128) or tensor.device_type != DL_CPU
        or address & (ITEMSIZE[code] - 1) or tensor.ndim > MOST_DIMS
    ):
        return False
    for axis in range(tensor.ndim - 1, -1, -1):
        if tensor.strides != NULL and tensor.strides[axis] != count and tensor.shape[axis] != 1:
            return False
        count *= tensor.shape[axis]
    found.span = Span(<char *>address, count * ITEMSIZE[code], NULL)
    found.ndim, found.code, found.dims, found.strides = tensor.ndim, code, tensor.shape, NULL
    found.device, found.readonly, found.ordinary = <void *>CPU, False, True
    # An array with no memory gives its offset as its address; `export` tells that from a low one.
    return not kind.is_lazy(array) and (address > BEYOND_OFFSETS or has_memory(array, kind))


cdef bint has_memory(object array, ArrayKind kind) except -1:
    try:
        return kind.export(array) is not None
    except TypeError:
        return False


cdef Leaves leaves_of(Tree tree, object device, bint written):
    """`device` is the communicator's. Where an immutable leaf would be written, a new array is."""
    cdef Leaves leaves = new_leaves(tree, written)
    cdef list order = tree.structure.order
    cdef ArrayKind kind
    cdef Array *found
    cdef int position
    adapter = None  # of the leaves that are described with no View
    for position in range(leaves.count):
        holder, found = tree.leaves[<Py_ssize_t>order[position]], &leaves.arrays[position]
        if describe_plain(holder, found) and not (written and found.readonly):
            leaves.holders[position] = holder
            continue
        kind = kind_of(holder)
        if (adapter is None or adapter is kind.adapter) and describe_exchanged(holder, kind, found):
            if written and adapter is None:
                leaves.described, leaves.all_written = [], kind.all_written
            if written:
                leaves.described.append(holder)
            adapter = kind.adapter
        elif written:
            holder = target_of(holder, leaves.name_of(position), device, found)
            leaves.has_new |= is_replacement(holder)
        else:
            holder = source_of(holder, leaves.name_of(position), device, found)
        leaves.holders[position] = holder
        leaves.ordinary &= found.ordinary
    return leaves


cdef Leaves new_results(Operation op, Leaves sources, int size, object device):
    cdef Leaves leaves = new_leaves(sources.tree, True)
    cdef int position
    leaves.has_new = True
    for position in range(leaves.count):
        leaves.holders[position] = result_of(
            op, &sources.arrays[position], sources.holders[position], None, 0, size, device,
            &leaves.arrays[position],
        )
        leaves.ordinary &= leaves.arrays[position].ordinary
    return leaves


cdef Leaves given_results(Operation op, Leaves sources, out, int rank, int size, object device):
    cdef Tree tree = Tree(out, "out")
    wanted = sources.tree.structure
    if tree.structure is not wanted and tree.structure.signature != wanted.signature:
        path, in_x, in_out = first_difference(wanted.outline(), tree.structure.outline())
        raise ValueError(f"out{path} is {in_out}, but x{path} is {in_x}; out has x's structure")
    cdef Leaves leaves = leaves_of(tree, device, True)
    cdef Array *x
    cdef Array *found
    cdef LeafName x_name = sources.name_of(0), name = leaves.name_of(0)
    cdef int position
    for position in range(leaves.count):
        x_name.position = name.position = position
        x, found = &sources.arrays[position], &leaves.arrays[position]
        if x.span.layout != NULL or found.span.layout != NULL:
            sources.view_at(position), leaves.view_at(position)
        check_result(op, x, found, rank, size, x_name, name)
    return leaves
