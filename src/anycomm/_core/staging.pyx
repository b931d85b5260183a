"""Gives a backend contiguous buffers for host arrays. `_arrays` extends both classes to devices."""

cimport cython

from anycomm._core.buffer cimport UINT8, Buffer, allocate, copy, part, references
from anycomm._core.streams cimport Streams
from anycomm._core.view cimport View, pack, unpack

from anycomm._device import CPU

cdef enum:
    LEAST_POOLED_BYTES = 128 << 10  # malloc keeps smaller blocks itself
    POOL_BYTES = 64 << 20
    POOL_BLOCKS = 32

cdef list pool = []  # the latest copies' memory, the most recent last; under the GIL


cdef Buffer pooled(Py_ssize_t nbytes):
    """Memory for a copy. New pages cost more than the copying does, so it is used again."""
    cdef Buffer block
    cdef Py_ssize_t at, total = 0
    if not LEAST_POOLED_BYTES <= nbytes <= POOL_BYTES:
        return allocate(nbytes)
    for at in reversed(range(len(pool))):
        block = <Buffer>pool[at]
        # Whatever uses any part of a block refers to its owner.
        if nbytes <= block.nbytes <= 2 * nbytes and references(<void *>block.owner) == 1:
            del pool[at]
            break
    else:
        block = allocate(nbytes)
    cdef Buffer data = part(block, 0, nbytes, UINT8)
    pool.append(block)
    for at in reversed(range(len(pool))):
        total += (<Buffer>pool[at]).nbytes
        if total > POOL_BYTES or len(pool) - at > POOL_BLOCKS:
            del pool[: at + 1]
            break
    return data


cdef class Memory:
    """The memory in which a call works: here the host's."""

    def __init__(self, device=CPU, stream=0):
        self.device, self.stream = device, stream

    cpdef Buffer allocate(self, Py_ssize_t nbytes):
        return allocate(nbytes)

    cpdef copy(self, Buffer dst, Buffer src):
        copy(dst, src)

    cpdef Buffer upload(self, Buffer data):
        """A host buffer's contents, in this memory."""
        return data

    def download(self, data):
        """Steps that give a buffer's contents on the host."""
        yield None
        return data

    def settle(self):
        """Steps that wait on the host for the work that has been enqueued."""
        return iter(())

    def reduce(self, dst, src, reduction):
        """Enqueue `dst = reduction(dst, src)` on the device; false if NumPy must do it."""
        return False


HOST_MEMORY = Memory()


@cython.freelist(16)
cdef class Staging:
    """One call's copies of its arrays.

    `source` and `target` only set memory aside. The copying is left to `load`, when it is the
    call's turn, so that it sees what earlier calls wrote, as it would in a contiguous array.
    """

    def __cinit__(self):
        self.memory = HOST_MEMORY

    cpdef Buffer source(self, View view):
        """Where the backend reads the array."""
        if view.contiguous:
            return view.as_buffer(UINT8)
        cdef Buffer data = pooled(view.nbytes)
        self.loads = self.loads or []
        self.loads.append((view, data))
        return data

    cpdef Buffer target(self, View view, bint keep):
        """Where the backend writes the array. With `keep` it starts with the array's values."""
        if view.contiguous:
            return view.as_buffer(UINT8)
        cdef Buffer data = Staging.source(self, view) if keep else pooled(view.nbytes)
        self.stores = self.stores or []
        self.stores.append((view, data))
        return data

    cpdef object load(self):
        """Fill the sources. Like `deliver`, it gives a handle if there is more to wait for."""
        if self.use is not None:
            self.use.start()
        while self.loads:
            view, data = self.loads.pop()
            pack(data, view)

    cpdef object deliver(self):
        """Carry the targets' contents to the caller's arrays."""
        while self.stores:
            view, data = self.stores.pop()
            unpack(view, data)


cdef Staging in_place_on(Streams streams, list views, bint aside, blocker):
    """The Staging of a call on a stream that needs no copies; None if it does."""
    cdef View view
    adapter = (<View>views[0]).kind.adapter if views else streams.adapter
    for view in views:
        if (
            not view.contiguous or view.stands_in or view.kind.adapter is not adapter
            or view.device is not streams.device
        ):
            return None
    cdef Staging staging = Staging.__new__(Staging)
    staging.use, staging.memory = streams.use(adapter, aside, blocker), <Memory>streams.memory
    if staging.memory is None or staging.memory.stream is not staging.use.stream:
        streams.memory = staging.memory = Memory(streams.device, staging.use.stream)
    return staging
