"""Turns an object into a pickle plus the memory of its arrays, and back.

The body is the pickle, an entry that describes each array, and the small arrays, end to end.
Large arrays travel after it, straight between their own memory.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from anycomm._core.buffer cimport UINT8, Buffer, host_buffer
from anycomm._core.view cimport MOST_DIMS, ArrayKind, View, empty, kind_of, pack, unpack, view_of

import pickle

from anycomm._arrays.adapters import adapter_named, claimant, info_named
from anycomm._arrays.convert import fill_from, read_into
from anycomm._device import CPU as _CPU
from anycomm._errors import is_interruption

cdef enum:
    MARK = 0x411C0B1E
    INLINE_BYTES = 32 << 10  # for a smaller array, a message of its own costs more than a copy

# It is followed by the framework's name, which bare bytes lack, and then by the shape.
cdef struct Entry:
    uint8_t code, ndim, name_bytes, on_device, requires_grad

cdef object CPU = _CPU
cdef object loads = pickle.loads, PickleBuffer = pickle.PickleBuffer
cdef object NUMPY = adapter_named("numpy")
cdef object ndarray = type(NUMPY.empty((0,), "uint8", CPU))


cdef inline Buffer piece_of(bytes body, Py_ssize_t start, Py_ssize_t nbytes):
    return host_buffer(PyBytes_AS_STRING(body) + start, nbytes, UINT8, body)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Packed:
    """An object that is ready to send."""

    cdef void write_slot(self, char *slot) noexcept:
        cdef size_t nbytes = min(self.header.body_bytes, <uint64_t>SLOT_ROOM)
        memcpy(slot, &self.header, sizeof(Header))
        memcpy(slot + sizeof(Header), PyBytes_AS_STRING(self.body), nbytes)
        memset(slot + sizeof(Header) + nbytes, 0, SLOT_ROOM - nbytes)

    cdef Buffer rest(self):
        return rest_of(self.body)


cdef Buffer rest_of(bytes body):
    """The part of a body that its slot has no room for; None if there is none."""
    return piece_of(body, SLOT_ROOM, len(body) - SLOT_ROOM) if len(body) > SLOT_ROOM else None


cdef Packed assemble(list chunks, list arrays):
    """`chunks` make up the pickle. `arrays` has each one's View, framework and `requires_grad`."""
    cdef Packed packed = Packed.__new__(Packed)
    cdef Py_ssize_t entries_bytes = 0, small_bytes = 0
    cdef View view
    cdef bytes name
    cdef Entry entry
    cdef bytes data = chunks[0] if len(chunks) == 1 else b"".join(chunks)
    for view, name, _ in arrays:
        entries_bytes += sizeof(Entry) + len(name) + view.ndim * sizeof(int64_t)
        small_bytes += view.nbytes if view.nbytes < INLINE_BYTES else 0
    cdef Py_ssize_t start = len(data) + entries_bytes
    packed.header = Header(MARK, entries_bytes, len(data), start + small_bytes)
    packed.body = data
    if not arrays:
        return packed
    packed.body, packed.large = PyBytes_FromStringAndSize(NULL, start + small_bytes), []
    cdef char *at = PyBytes_AS_STRING(packed.body)
    at = append(at, PyBytes_AS_STRING(data), len(data))
    for view, name, requires_grad in arrays:
        entry = Entry(view.code, view.ndim, len(name), view.device is not CPU, bool(requires_grad))
        at = append(at, &entry, sizeof(Entry))
        at = append(at, PyBytes_AS_STRING(name), len(name))
        at = append(at, view.dims, view.ndim * sizeof(int64_t))
        if view.nbytes >= INLINE_BYTES:
            packed.large.append(view)
            continue
        if view.device is CPU:
            pack(piece_of(packed.body, start, view.nbytes), view)
        else:
            read_into(piece_of(packed.body, start, view.nbytes), view)
        start += view.nbytes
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
    cdef list chunks, arrays
    cdef readonly object write

    def __init__(self):
        self.chunks, self.arrays = [], []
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
        self.arrays.append((view, kind.name.encode(), requires_grad))
        self.token = PickleBuffer(bytearray())
        return _same, (self.token,)

    def take_buffer(self, buffer):
        """False sends it out of band."""
        if buffer is self.token:
            return False
        data = buffer.raw()
        if data.nbytes < INLINE_BYTES:
            return True
        self.arrays.append((view_of(data), b"", False))
        return False


cdef Packed pack_object(object obj):
    global spare_packer
    # Taken while in use, since pickling may run code that makes an object call of its own.
    cdef Packer packer = spare_packer
    spare_packer = None
    if packer is None:
        packer = Packer()
    cdef Packed packed
    try:
        packer.dump(obj)
        packed = assemble(packer.chunks, packer.arrays)
    finally:
        packer.clear_memo()
        del packer.chunks[:], packer.arrays[:]
    if packed.header.pickle_bytes < 4096:  # a grown memo table is slow to clear
        spare_packer = packer
    return packed


cdef Packed pack_array(View view):
    """An array by itself, whose receiver chooses the framework."""
    if view.stands_in:
        view.kind.adapter.assign(view.array, view.given)
    return assemble([b""], [(view, b"numpy", False)])


@cython.final
cdef class Placement:
    """Where received arrays are rebuilt: in a framework, or in their sender's if that is None.

    Arrays that were on a device go to `device`, and with `always_on_device` all do.
    """

    def __init__(self, framework, device, bint always_on_device=False):
        if framework is not None:
            adapter_named(framework)
        self.framework, self.device, self.always_on_device = framework, device, always_on_device
        self.known = {}

    cdef View make(self, object framework, int code, int ndim, void *dims, bint was_on_device):
        """`framework` is the sender's, as bytes."""
        cdef int64_t[MOST_DIMS] shape
        memcpy(shape, dims, ndim * sizeof(int64_t))
        if not framework:
            return empty(NUMPY, ndim, shape, code, CPU)
        home = self.known.get((framework, was_on_device))
        if home is None:
            name = self.framework or framework.decode()
            memory = info_named(name).memory
            there = was_on_device or self.always_on_device or "cpu" not in memory
            device = self.device if there and self.device.kind in memory else CPU
            if device is CPU and "cpu" not in memory:
                raise ValueError(
                    f"a {name} array arrived, but this communicator is on {self.device}; "
                    "pass arrays='numpy', or init with device='cuda'"
                )
            home = self.known[framework, was_on_device] = adapter_named(name), device
        return empty(home[0], ndim, shape, code, home[1])


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Incoming:
    """An object that is being received: first its `rest`, and then its `large` arrays."""

    cdef Buffer rest(self):
        return rest_of(self.body)

    cdef int make_arrays(self, Placement placement) except -1:
        """Once the body is whole. An array that can't be rebuilt is still received, so that the
        ranks stay in step, and `open` raises."""
        cdef char *body = PyBytes_AS_STRING(self.body)
        cdef Py_ssize_t at = self.header.pickle_bytes, end = at + self.header.entries_bytes
        cdef Py_ssize_t start = end
        cdef Entry entry
        cdef View view
        if at == end:
            return 0
        self.views, self.large, self.with_grad = [], [], []
        while at < end:
            memcpy(&entry, body + at, sizeof(Entry))
            at += sizeof(Entry)
            framework = body[at : at + entry.name_bytes]
            at += entry.name_bytes
            try:
                view = placement.make(framework, entry.code, entry.ndim, body + at, entry.on_device)
            except (TypeError, ValueError) as error:
                if is_interruption(error):
                    raise
                self.error = error
                view = placement.make(b"", entry.code, entry.ndim, body + at, False)
            at += entry.ndim * sizeof(int64_t)
            self.views.append(view)
            if entry.requires_grad:
                self.with_grad.append(view)
            if view.nbytes >= INLINE_BYTES:
                self.large.append(view)
                continue
            if view.device is CPU:
                unpack(view, piece_of(self.body, start, view.nbytes))
            else:
                fill_from(view, piece_of(self.body, start, view.nbytes))
            start += view.nbytes
        return 0

    cdef object open(self):
        cdef View view
        if self.views is None:
            return loads(self.body)
        if self.error is not None:
            error, self.error = self.error, None
            error.add_note("The object was received; pass arrays= to rebuild it elsewhere.")
            raise error
        for view in self.with_grad:
            try:
                view.kind.adapter.require_grad(view.array)
            except NotImplementedError:
                pass
        if not self.header.pickle_bytes:
            return (<View>self.views[0]).array
        return loads(self.body, buffers=[view.array for view in self.views])  # to the pickle's end


cdef Incoming read_slot(char *slot):
    """None if this is not a slot."""
    cdef Incoming incoming = Incoming.__new__(Incoming)
    memcpy(&incoming.header, slot, sizeof(Header))
    if incoming.header.mark != MARK:
        return None
    cdef uint64_t nbytes = incoming.header.body_bytes
    incoming.body = PyBytes_FromStringAndSize(NULL, nbytes)
    memcpy(PyBytes_AS_STRING(incoming.body), slot + sizeof(Header), min(nbytes, <uint64_t>SLOT_ROOM))
    return incoming
