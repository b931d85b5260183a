"""Turns an object into a pickle plus the memory of its arrays, and back.

The body is the pickle, an entry that describes each array, and the small arrays, end to end.
Large arrays travel after it, straight between their own memory.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from anycomm._core.buffer cimport UINT8, Buffer, allocate, host_buffer
from anycomm._core.view cimport MOST_DIMS, ArrayKind, View, empty, kind_of, view_of

import pickle

import numpy as np

from anycomm._arrays.adapters import adapter_named, claimant, info_named
from anycomm._arrays.convert import fill_from, read_into
from anycomm._device import CPU as _CPU
from anycomm._errors import is_interruption

cdef extern from "Python.h":
    int clear_list "PyList_SetSlice"(list, Py_ssize_t, Py_ssize_t, void *) except -1

cdef enum:
    MARK = 0x411C0B1E
    INLINE_BYTES = 32 << 10  # for a smaller array, a message of its own costs more than a copy

# It is followed by the shape, and then by the name of the sender's framework, if that matters.
cdef struct Entry:
    uint8_t code, ndim, name_bytes, on_device, requires_grad

cdef object CPU = _CPU, ndarray = np.ndarray
cdef object loads = pickle.loads, PickleBuffer = pickle.PickleBuffer
cdef tuple UNNAMED = (b"", False)
cdef list NO_CHUNKS = []


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Packed:
    """An object that is ready to send."""


cdef Packed assemble(list chunks, views, list details, Py_ssize_t slot_bytes):
    """`chunks` make up the pickle. `details` has each view's framework and `requires_grad`."""
    cdef Packed packed = Packed.__new__(Packed)
    cdef Header header = Header(MARK, 0, 0, 0, sizeof(Header))
    cdef Py_ssize_t index, count = len(views)
    cdef View view
    cdef bytes name = b""
    cdef Entry entry
    cdef bint requires_grad = False
    for chunk in chunks:
        header.pickle_bytes += len(chunk if type(chunk) is bytes else memoryview(chunk).cast("B"))
    for index in range(count):
        view = views[index]
        name = name if details is None else details[index][0]
        header.entries_bytes += sizeof(Entry) + view.ndim * sizeof(int64_t) + len(name)
        header.nbytes += view.nbytes if view.nbytes < INLINE_BYTES else 0
    header.nbytes += header.pickle_bytes + header.entries_bytes
    header.longest = min(header.nbytes, <uint64_t>UINT32_MAX)
    packed.data = allocate(max(<Py_ssize_t>header.nbytes, slot_bytes))
    packed.header = <Header *>packed.data.data
    memset(packed.data.data + header.nbytes, 0, packed.data.nbytes - header.nbytes)
    cdef char *at = append(packed.data.data, &header, sizeof(Header))
    for chunk in chunks:
        data = <bytes>chunk if type(chunk) is bytes else bytes(chunk)
        at = append(at, PyBytes_AS_STRING(data), len(data))
    cdef char *small = at + header.entries_bytes
    for index in range(count):
        view = views[index]
        if details is not None:
            name, requires_grad = details[index]
        entry = Entry(view.code, view.ndim, len(name), view.device is not CPU, requires_grad)
        at = append(at, &entry, sizeof(Entry))
        at = append(at, view.dims, view.ndim * sizeof(int64_t))
        at = append(at, PyBytes_AS_STRING(name), len(name))
        if view.nbytes >= INLINE_BYTES:
            packed.large = packed.large or []
            packed.large.append(view)
            continue
        if view.device is CPU:
            view.copy_flat(small, True)
        else:
            read_into(host_buffer(small, view.nbytes, UINT8, packed.data), view)
        small += view.nbytes
    return packed


cdef inline char *append(char *at, const void *data, size_t nbytes) noexcept:
    return <char *>memcpy(at, data, nbytes) + nbytes


def _same(array):
    """Unpickling puts the rebuilt array where its out-of-band buffer would go."""
    return array


class _Pickler(pickle.Pickler):
    """Unlike its base, it can be given a `reducer_override`."""


# Caches. Any thread may use them, under the GIL.
cdef dict array_types = {}
cdef Packer spare_packer = None


@cython.final
cdef class Packer:
    """A pickler that sets arrays aside. Making one takes longer than pickling a small object."""

    cdef object dump, clear_memo, token
    cdef list chunks, views, details
    cdef readonly object write

    def __init__(self):
        self.chunks, self.views, self.details = [], [], []
        self.write = self.chunks.append
        pickler = _Pickler(self, 5, buffer_callback=self.take_buffer)
        pickler.reducer_override = self.reduce
        self.dump, self.clear_memo = pickler.dump, pickler.clear_memo

    def reduce(self, obj):
        is_array = array_types.get(type(obj))
        if is_array is None:
            is_array = array_types[type(obj)] = claimant(type(obj)) is not None
        if not is_array:
            return NotImplemented
        cdef ArrayKind kind = kind_of(obj)
        cdef bint plain_numpy = type(obj) is ndarray
        if not (plain_numpy or kind.adapter.is_plain(obj)):
            return NotImplemented
        try:
            view = view_of(obj)
        except TypeError as error:  # a dtype of which only its framework knows
            if is_interruption(error):
                raise
            return NotImplemented
        requires_grad = not plain_numpy and kind.adapter.requires_grad(obj)
        self.views.append(view)
        self.details.append((kind.name.encode(), requires_grad))
        self.token = PickleBuffer(bytearray())
        return _same, (self.token,)

    def take_buffer(self, buffer):
        """False sends it out of band."""
        if buffer is self.token:
            return False
        data = buffer.raw()
        if data.nbytes < INLINE_BYTES:
            return True
        self.views.append(view_of(data))
        self.details.append(UNNAMED)
        return False


cdef Packed pack_object(object obj, Py_ssize_t slot_bytes):
    try:
        return pickle_object(obj, slot_bytes)
    except pickle.PicklingError:
        # pickle also says this if memory runs out while it looks up a name. That must not pass for
        # a bad argument, after which the communicator goes on. A bad argument fails again.
        pass
    return pickle_object(obj, slot_bytes)


cdef Packed pickle_object(object obj, Py_ssize_t slot_bytes):
    global spare_packer
    # Taken while in use, since pickling may run code that makes an object call of its own.
    cdef Packer packer = spare_packer
    spare_packer = None
    if packer is None:
        packer = Packer()
    cdef Packed packed
    try:
        packer.dump(obj)
        packed = assemble(packer.chunks, packer.views, packer.details, slot_bytes)
    finally:
        packer.clear_memo()
        clear_list(packer.chunks, 0, len(packer.chunks), NULL)
        if packer.views:
            packer.views, packer.details = [], []
    if packed.header.pickle_bytes < 4096:  # a grown memo table is slow to clear
        spare_packer = packer
    return packed


cdef Packed pack_array(View view, Py_ssize_t slot_bytes):
    """An array by itself, whose receiver chooses the framework."""
    if view.stands_in:
        view.kind.adapter.assign(view.array, view.given)
    return assemble(NO_CHUNKS, (view,), None, slot_bytes)


@cython.final
cdef class Placement:
    """Where received arrays are rebuilt: in a framework, or in their sender's if that is None.

    Arrays that were on a device go to `device`. With `always_on_device` all do, and none of them
    stands for bare bytes.
    """

    def __init__(self, framework, device, bint always_on_device=False):
        if framework is not None:
            adapter_named(framework)
        self.framework, self.device, self.always_on_device = framework, device, always_on_device

    cdef View make(self, char *start):
        """A new array for the entry that starts there."""
        cdef Entry *entry = <Entry *>start
        cdef int64_t[MOST_DIMS] dims
        cdef char *name = start + sizeof(Entry) + entry.ndim * sizeof(int64_t)
        cdef tuple latest = self.latest
        memcpy(dims, start + sizeof(Entry), entry.ndim * sizeof(int64_t))
        if (
            latest is None or (latest[1] is True) != entry.on_device
            or len(<bytes>latest[0]) != entry.name_bytes
            or memcmp(PyBytes_AS_STRING(latest[0]), name, entry.name_bytes)
        ):
            sender = name[: entry.name_bytes]
            latest = self.latest = (
                sender, entry.on_device != 0, *self.home(sender, entry.on_device)
            )
        return empty(latest[2], entry.ndim, dims, entry.code, latest[3])

    def home(self, bytes sender, bint was_on_device):
        """The adapter and the device for an array of the sender's framework."""
        name = (self.framework or sender.decode()) if sender or self.always_on_device else "numpy"
        memory = info_named(name).memory
        there = was_on_device or self.always_on_device or "cpu" not in memory
        device = self.device if there and self.device.kind in memory else CPU
        if device is CPU and "cpu" not in memory:
            raise ValueError(
                f"a {name} array arrived, but this communicator is on {self.device}; "
                "pass arrays='numpy', or init with device='cuda'"
            )
        return adapter_named(name), device


cdef Placement AS_NUMPY = Placement("numpy", CPU)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Incoming:
    """An object that is being received: first what its slot lacks, and then its `large` arrays."""

    cdef int make_arrays(self, Placement placement) except -1:
        """Once the body is whole.

        An array that can't be rebuilt is still received, so that the ranks stay in step. Then
        `open` raises.
        """
        cdef char *at = self.start + sizeof(Header) + self.header.pickle_bytes
        cdef char *end = at + self.header.entries_bytes
        cdef char *small = end
        cdef Entry *entry
        cdef View view
        if at < end:
            self.arrays = []
        while at < end:
            try:
                view = placement.make(at)
            except (TypeError, ValueError) as error:
                if is_interruption(error):
                    raise
                self.error, view = error, AS_NUMPY.make(at)
            entry = <Entry *>at
            at += sizeof(Entry) + entry.ndim * sizeof(int64_t) + entry.name_bytes
            self.arrays.append(view.array)
            if entry.requires_grad:
                self.with_grad = self.with_grad or []
                self.with_grad.append(view)
            if view.nbytes >= INLINE_BYTES:
                self.large = self.large or []
                self.large.append(view)
                continue
            if view.device is CPU:
                view.copy_flat(small, False)
            else:
                fill_from(view, host_buffer(small, view.nbytes, UINT8, self.owner))
            small += view.nbytes
        return 0

    cdef object open(self):
        cdef View view
        cdef Py_ssize_t nbytes = self.header.pickle_bytes
        if self.error is not None:
            error, self.error = self.error, None
            error.add_note("The object was received; pass arrays= to rebuild it elsewhere.")
            raise error
        for view in self.with_grad or ():
            try:
                view.kind.adapter.require_grad(view.array)
            except NotImplementedError:
                pass
        if not nbytes:
            return self.arrays[0]
        data = host_buffer(self.start + sizeof(Header), nbytes, UINT8, self.owner)
        return loads(data) if self.arrays is None else loads(data, buffers=self.arrays)


cdef Incoming read_slot(Buffer slots, Py_ssize_t start, Py_ssize_t slot_bytes):
    """None if there is no slot at `start`."""
    cdef Incoming incoming = Incoming.__new__(Incoming)
    memcpy(&incoming.header, slots.data + start, sizeof(Header))
    if incoming.header.mark != MARK:
        return None
    incoming.owner, incoming.start = slots, slots.data + start
    if incoming.header.nbytes > <uint64_t>slot_bytes:
        incoming.owner = allocate(incoming.header.nbytes)
        incoming.start = <char *>memcpy(incoming.owner.data, incoming.start, slot_bytes)
    return incoming
