"""Lays out an object's pickle and the memory of its arrays for sending, and reads them back.

The body is the pickle, an entry that describes each array, and the small arrays, end to end.
Large arrays travel after it, straight between their own memory.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from anycomm._core.buffer cimport UINT8, Buffer, allocate, host_buffer
from anycomm._core.results cimport resolve_each
from anycomm._core.view cimport MOST_DIMS, View, empty, prefer_huge_pages, to_write, view_of
from anycomm._objects.pickling cimport (
    ARRAY, ARRAY_WITH_GRAD, BYTEARRAY, BYTES, INLINE_BYTES, OWN_FRAMEWORK, REPEAT, Packer,
)

import pickle

from anycomm._arrays.adapters import adapter_named, info_named
from anycomm._arrays.convert import fill_from, read_into
from anycomm._device import CPU as _CPU
from anycomm._errors import is_interruption

cdef enum:
    MARK = 0x411C0B1E

# It is followed by the shape, and then by the name of the sender's framework, if that matters.
cdef struct Entry:
    uint8_t code, ndim, name_bytes, on_device, role

cdef object CPU = _CPU, loads = pickle.loads
cdef list NO_CHUNKS = []
cdef Packer spare_packer = None  # any thread may take it, under the GIL


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Packed:
    """An object that is ready to send."""


cdef Packed assemble(list chunks, views, list details, Py_ssize_t slot_bytes):
    """`chunks` make up the pickle. `details` has each view's framework and Role."""
    cdef Packed packed = Packed.__new__(Packed)
    cdef Header header = Header(MARK, 0, 0, 0, sizeof(Header))
    cdef Py_ssize_t index, count = len(views)
    cdef View view
    cdef bytes chunk, name = b""
    cdef Entry entry
    cdef uint8_t role = ARRAY
    for chunk in chunks:
        header.pickle_bytes += len(chunk)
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
        at = append(at, PyBytes_AS_STRING(chunk), len(chunk))
    cdef char *small = at + header.entries_bytes
    for index in range(count):
        view = views[index]
        if details is not None:
            name, role = details[index]
        entry = Entry(view.code, view.ndim, len(name), view.device is not CPU, role)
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


cdef Packed pack_object(object obj, Py_ssize_t slot_bytes, bint last):
    """`last` is false if the call pickles another object before it sends this one."""
    try:
        return pickle_object(obj, slot_bytes, last)
    except pickle.PicklingError:
        # pickle also says this if memory runs out while it looks up a name. That must not pass for
        # a bad argument, after which the communicator goes on. A bad argument fails again.
        pass
    return pickle_object(obj, slot_bytes, last)


cdef Packed pickle_object(object obj, Py_ssize_t slot_bytes, bint last):
    global spare_packer
    # Taken while in use, since pickling may run code that makes an object call of its own.
    cdef Packer packer = spare_packer
    spare_packer = None
    if packer is None:
        packer = Packer()
    cdef Packed packed
    try:
        packer.dump(obj)
        if not last:
            packer.copy_borrowed(INLINE_BYTES)  # the smaller ones are copied next
        packed = assemble(packer.chunks, packer.views, packer.details, slot_bytes)
    finally:
        packer.clear()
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

    Arrays that were on a device go to `device`. With `always_on_device` all do.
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
        if entry.role & OWN_FRAMEWORK:
            sender = name[: entry.name_bytes]
            adapter, device = self.home(sender.decode(), entry.on_device)
            return empty(adapter, entry.ndim, dims, entry.code, device)
        if (
            latest is None or (latest[1] is True) != entry.on_device
            or len(<bytes>latest[0]) != entry.name_bytes
            or memcmp(PyBytes_AS_STRING(latest[0]), name, entry.name_bytes)
        ):
            sender = name[: entry.name_bytes]
            home = self.home(self.framework or sender.decode(), entry.on_device)
            latest = self.latest = (sender, entry.on_device != 0, *home)
        return empty(latest[2], entry.ndim, dims, entry.code, latest[3])

    def home(self, name, bint was_on_device):
        """The adapter and the device for an array that is rebuilt in this framework."""
        memory = info_named(name).memory
        there = was_on_device or self.always_on_device or "cpu" not in memory
        device = self.device if there and self.device.kind in memory else CPU
        if device is CPU and "cpu" not in memory:
            raise ValueError(
                f"a {name} array arrived, but this communicator is on {self.device}; "
                "pass arrays='numpy', or init with device='cuda'"
            )
        return adapter_named(name), device


cdef View make_buffer(char *start, int role):
    """A new bytes or bytearray object for the entry that starts there, as its View's `array`."""
    cdef int64_t nbytes
    memcpy(&nbytes, start + sizeof(Entry), sizeof(int64_t))
    cdef char *data
    if role == BYTES:
        made = PyBytes_FromStringAndSize(NULL, nbytes)
        data = PyBytes_AS_STRING(made)
    else:
        made = PyByteArray_FromStringAndSize(NULL, nbytes)
        data = PyByteArray_AS_STRING(made)
    # Not through its own buffer, since a bytearray can't be resized while that is held.
    cdef View view = view_of(host_buffer(data, nbytes, UINT8, made))
    view.array = made
    prefer_huge_pages(view)
    return view


cdef View make_ndarray(char *start):
    """A new NumPy array for the entry that starts there, whatever its framework."""
    cdef Entry *entry = <Entry *>start
    cdef int64_t[MOST_DIMS] dims
    memcpy(dims, start + sizeof(Entry), entry.ndim * sizeof(int64_t))
    return empty(adapter_named("numpy"), entry.ndim, dims, entry.code, CPU)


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
        cdef int role
        if at < end:
            self.arrays = []
        while at < end:
            entry = <Entry *>at
            role = entry.role & ~OWN_FRAMEWORK
            try:
                if role in (BYTES, BYTEARRAY):
                    view = make_buffer(at, role)
                else:
                    view = make_ndarray(at) if role == REPEAT else placement.make(at)
            except (TypeError, ValueError, BufferError) as error:
                if is_interruption(error):
                    raise
                self.error, view = error, make_ndarray(at)
            at += sizeof(Entry) + entry.ndim * sizeof(int64_t) + entry.name_bytes
            self.has_immutable |= view.freeze is not None
            self.arrays.append(view.array if view.freeze is None else to_write(view))
            if role == ARRAY_WITH_GRAD:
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
            if role == REPEAT:
                self.arrays[-1] = self.arrays[view.array]
        return 0

    cdef object open(self):
        cdef View view
        cdef Py_ssize_t nbytes = self.header.pickle_bytes
        if self.error is not None:
            error, self.error = self.error, None
            error.add_note("The object was received; pass arrays= to rebuild it elsewhere.")
            raise error
        if self.has_immutable:
            self.arrays = resolve_each(self.arrays)
        for view in self.with_grad or ():
            if view.freeze is not None:
                continue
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
