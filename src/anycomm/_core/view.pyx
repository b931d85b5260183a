"""Reads where an array's memory is, whatever its framework, and makes new arrays."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uintptr_t
from posix.mman cimport MADV_HUGEPAGE, madvise
from span cimport Layout, Span, copy_whole

from anycomm._core cimport buffer
from anycomm._core.buffer cimport (
    DTYPE_COUNT, ITEMSIZE, UINT8, Buffer, code_of, copy, dlpack_code, host_buffer, unsupported,
)
from dlpack cimport (
    DL_COPIED, DL_CPU, DL_READ_ONLY, DLExchange, DLManaged, DLTensor, DLVersioned,
)
from anycomm._core.foreign cimport check_meaning, has_own_interfaces
from anycomm._core.results cimport resolved

import numpy as np

from anycomm._device import CPU as _CPU, Device
from anycomm._dtypes import ALL_DTYPES, FLOAT8, numpy_dtype

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int, cnp.npy_intp *, void *, int)

cdef enum:
    NUMPY_TYPES = 24  # built in; those of ml_dtypes get later numbers
    HUGE_PAGE = 2 << 20
    DL_ROCM = 10

cdef object CPU = _CPU
cdef tuple DTYPES = ALL_DTYPES
cdef dict ML_DTYPES = {name: code_of(name) for name in ("bfloat16", *FLOAT8)}
cdef int[NUMPY_TYPES] NUMPY_CODE
for _number in range(NUMPY_TYPES):
    NUMPY_CODE[_number] = -1
for _letter in "?bBhHiIlLqQefdFD":
    NUMPY_CODE[np.dtype(_letter).num] = code_of(np.dtype(_letter).name)

# Caches. Any thread may fill them, under the GIL.
cdef dict kinds = {}
cdef dict devices = {CPU: CPU}
cdef list numpy_dtypes = [None] * DTYPE_COUNT
cdef object classify = None
cdef ArrayKind NDARRAY = None, latest_kind = None
cdef object latest_type = None


@cython.final
cdef class ArrayKind:
    """How to read one array type. A method that its adapter doesn't override is None here."""

    def __init__(
        self, array_type, name, adapter, memories, *, export=None, written=None, as_strided=None,
        freeze=None, unclaimed=False, is_container=False,
    ):
        self.name, self.adapter, self.devices = name, adapter, {}
        self.memory = next((kind for kind in memories if kind != "cpu"), None)
        self.device_only = "cpu" not in memories and hasattr(array_type, "__dlpack__")
        self.export, self.written, self.as_strided = export, written, as_strided
        self.freeze, self.unclaimed, self.is_container = freeze, unclaimed, is_container
        capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
        cdef DLExchange *exchange
        if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            exchange = <DLExchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
            if exchange.major == 1 and exchange.describe != NULL:
                self.exchange = exchange
        # Asking would cost a framework's fast path more than all the rest of it. An adapter that
        # hears of every write can refuse one itself.
        fast = self.exchange != NULL and written is not None
        self.ask_before_writing = not fast and has_own_interfaces(array_type)
        if fast and array_type in getattr(adapter, "_ordinary_types", ()):
            self.is_lazy, self.all_written = adapter._is_lazy, adapter._all_written


cpdef object interned(device):
    """The one object for a device, so that devices can be compared by identity."""
    return devices.setdefault(device, device)


def classify_with(function):
    """Set the function that gives the ArrayKind of a type."""
    global classify, NDARRAY
    classify, NDARRAY = function, function(np.ndarray)


cpdef ArrayKind kind_of(object array):
    global latest_type, latest_kind
    if cnp.PyArray_CheckExact(array):
        return NDARRAY
    if type(array) is not latest_type:
        kind = kinds.get(type(array))
        if kind is None:
            kind = kinds[type(array)] = classify(type(array))
        latest_type, latest_kind = type(array), <ArrayKind>kind
    return latest_kind


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class View:
    """An array's layout, as it was when it was read.

    `given` is the caller's array, and so is `array`, unless the adapter won't export it. Then
    `array` is a new, contiguous one that `stands_in` for it.
    """

    def __dealloc__(self):
        if self.dims != self.inline_layout:
            PyMem_Free(self.dims)

    cdef int set_ndim(self, int ndim) except -1:
        if ndim > MOST_DIMS:
            raise TypeError(f"an array has at most {MOST_DIMS} dimensions; this one has {ndim}")
        self.dims = self.inline_layout
        if ndim > INLINE_DIMS:
            self.dims = <int64_t *>PyMem_Malloc(2 * ndim * sizeof(int64_t))
            if self.dims == NULL:
                raise MemoryError
        self.ndim, self.strides = ndim, self.dims + ndim
        self.layout = Layout(ndim, ITEMSIZE[self.code], self.dims, self.strides, NULL, 0)
        return 0

    @property
    def shape(self):
        return tuple([self.dims[axis] for axis in range(self.ndim)])

    @property
    def dtype(self):
        return DTYPES[self.code]

    @property
    def value(self):
        """A new array that has been filled, in its framework's own type."""
        return self.array if self.freeze is None else resolved(to_write(self))

    @property
    def buffer(self):
        """The array's bytes, if it is contiguous."""
        return self.as_buffer(UINT8)

    cdef Buffer as_buffer(self, int code):
        cdef Buffer data = host_buffer(self.data, self.nbytes, code, self.owner)
        if self.device is not CPU:
            data.device = self.device
        if not self.contiguous:
            data.layout, data.owner = &self.layout, self
        return data

    cdef void copy_flat(self, char *flat, bint packing) noexcept:
        """`pack` or `unpack` a small host array, with no Buffer made for it."""
        cdef Span own = Span(self.data, self.nbytes, NULL), other = Span(flat, self.nbytes, NULL)
        if not self.contiguous:
            own.layout = &self.layout
        copy_whole(&other if packing else &own, &own if packing else &other)

    cdef void describe(self, Array *found) noexcept:
        found.span = Span(self.data, self.nbytes, NULL)
        if not self.contiguous:
            found.span.layout = &self.layout
        found.ndim, found.code = self.ndim, self.code
        found.dims, found.strides = self.dims, self.strides
        found.device, found.readonly = <void *>self.device, self.readonly
        found.ordinary = self.device is CPU and not self.stands_in


cdef inline bint is_read_only(cnp.ndarray array) noexcept:
    # The sign bit marks a result of broadcast_arrays, which NumPy exports as read-only.
    return not cnp.PyArray_ISWRITEABLE(array) or cnp.PyArray_FLAGS(array) < 0


cdef bint describe_plain(object array, Array *found) noexcept:
    """Describe a contiguous ndarray of a built-in dtype; false for any array that needs a View."""
    if not cnp.PyArray_CheckExact(array) or cnp.PyArray_TYPE(<cnp.ndarray>array) >= NUMPY_TYPES:
        return False
    found.code = NUMPY_CODE[cnp.PyArray_TYPE(<cnp.ndarray>array)]
    if found.code < 0 or not cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>array):
        return False
    found.ndim = cnp.PyArray_NDIM(<cnp.ndarray>array)
    found.dims = <int64_t *>cnp.PyArray_DIMS(<cnp.ndarray>array)
    found.strides = <int64_t *>cnp.PyArray_STRIDES(<cnp.ndarray>array)
    found.span = Span(<char *>cnp.PyArray_DATA(<cnp.ndarray>array), ITEMSIZE[found.code], NULL)
    for axis in range(found.ndim):
        found.span.nbytes *= found.dims[axis]
    found.device, found.ordinary = <void *>CPU, True
    found.readonly = is_read_only(<cnp.ndarray>array)
    return True


cdef View read(object array):
    """The array's View. A stand-in has yet to be filled."""
    cdef ArrayKind kind = kind_of(array), exporter = kind
    exported = array
    if kind.export is not None:
        exported = kind.export(array)
        if exported is None:
            return stand_in(array, kind)
        if type(exported) is not type(array):
            exporter = kind_of(exported)
    cdef View view = View.__new__(View)
    cdef DLTensor tensor
    view.array = view.given = array
    view.kind, view.owner, view.device = kind, exported, CPU
    if cnp.PyArray_Check(exported):
        read_ndarray(view, <cnp.ndarray>exported)
    elif exporter.exchange != NULL:
        (<DLExchange *>exporter.exchange).describe(<void *>exported, &tensor)
        read_tensor(view, &tensor)
    elif exporter.device_only:
        read_capsule(view, exported, False)
    elif hasattr(exported, "__dlpack__"):
        read_capsule(view, exported, is_on_host(exported))
    else:
        read_buffer(view, exported)
    if kind.unclaimed:
        check_meaning(array)
    return view


cpdef View view_of(object array):
    """The array's View or, if its adapter won't export it, a copy's."""
    cdef View view = read(array)
    if view.stands_in:
        view.kind.adapter.assign(view.array, array)
    return view


cdef View stand_in(object array, ArrayKind kind):
    device_type, index = array.__dlpack_device__()
    device = CPU if on_host(device_type) else device_of(kind, device_type, index, array)
    dtype = str(array.dtype).rpartition(".")[2].lower()
    cdef View view = new_array(kind.adapter, tuple(array.shape), dtype, device)
    view.given, view.stands_in = array, True
    return view


cdef View given_layout(View view):
    """For its strides alone: the View of the array that a stand-in replaces, if it can be had."""
    if not view.stands_in or view.kind.exchange == NULL:
        return view
    cdef View given = View.__new__(View)
    cdef DLTensor tensor
    given.array, given.kind, given.device = view.given, view.kind, CPU
    try:
        (<DLExchange *>view.kind.exchange).describe(<void *>view.given, &tensor)
    except (BufferError, RuntimeError):
        return view
    read_tensor(given, &tensor)
    return given


cdef inline bint on_host(int device_type) noexcept:
    return device_type in (DL_CPU, 3, 11)  # 3 and 11 are pinned host memory


cdef object device_of(ArrayKind kind, int device_type, int index, object array):
    device = kind.devices.get(index)
    if device is not None:
        return device
    if kind.memory is None:
        raise TypeError(
            f"no plugin handles device arrays of type {type(array).__name__}; "
            "convert it with from_dlpack in torch, Paddle or CuPy"
        )
    if device_type == DL_ROCM and kind.memory == "cuda":
        buffer.CUDA_TYPE = DL_ROCM
    kind.devices[index] = device = interned(Device(f"{kind.memory}:{index}"))
    return device


cdef inline int read_ndarray(View view, cnp.ndarray array) except -1:
    cdef int number = cnp.PyArray_TYPE(array), axis
    if number < NUMPY_TYPES:
        view.code = NUMPY_CODE[number]
    else:
        view.code = ML_DTYPES.get(array.dtype.type.__name__, -1)
    if view.code < 0 or not cnp.PyArray_ISNOTSWAPPED(array):
        raise unsupported(array.dtype)
    view.data = <char *>cnp.PyArray_DATA(array)
    view.set_ndim(cnp.PyArray_NDIM(array))
    view.nbytes = ITEMSIZE[view.code]
    for axis in range(view.ndim):
        view.dims[axis] = cnp.PyArray_DIM(array, axis)
        view.strides[axis] = cnp.PyArray_STRIDE(array, axis)
        view.nbytes *= view.dims[axis]
    view.contiguous = cnp.PyArray_ISCARRAY_RO(array) or not view.nbytes  # and aligned
    view.readonly = is_read_only(array)
    return 0


cdef int read_buffer(View view, object array) except -1:
    try:
        memory = memoryview(array)
    except TypeError:
        raise TypeError(
            f"expected an array, got {type(array).__name__}; "
            "convert it to a NumPy array, or use the object calls"
        ) from None
    view.owner = np.asarray(memory)
    read_ndarray(view, view.owner)
    view.readonly |= memory.readonly
    return 0


cdef bint is_on_host(object array) except -1:
    locate = getattr(array, "__dlpack_device__", None)
    if locate is None:
        raise TypeError(
            f"this {type(array).__name__} is on no device; if it is being traced, as by jax.jit, "
            "make the call outside the traced function"
        )
    return on_host(locate()[0])


cdef int read_capsule(View view, object array, bint here) except -1:
    cdef DLVersioned *versioned
    try:
        if here:
            capsule = array.__dlpack__(max_version=(1, 0))
        else:
            capsule = array.__dlpack__(max_version=(1, 0), stream=-1)
    except TypeError:
        capsule = array.__dlpack__() if here else array.__dlpack__(stream=-1)
    # The capsule is never marked as consumed, so its own destructor releases the tensor.
    view.owner = capsule, array
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        view.readonly = versioned.flags & (DL_READ_ONLY | DL_COPIED) != 0
        return read_tensor(view, &versioned.tensor)
    view.unflagged = True
    return read_tensor(view, &(<DLManaged *>PyCapsule_GetPointer(capsule, "dltensor")).tensor)


cdef int read_tensor(View view, DLTensor *tensor) except -1:
    cdef int code = dlpack_code(tensor), axis
    if code < 0:
        raise unsupported(getattr(view.array, "dtype", f"{tensor.code}:{tensor.bits}"))
    view.code, view.nbytes = code, ITEMSIZE[code]
    view.data = <char *>(<uintptr_t>tensor.data + tensor.byte_offset)
    view.set_ndim(tensor.ndim)
    view.contiguous = <uintptr_t>view.data & (min(ITEMSIZE[code], 8) - 1) == 0
    for axis in range(view.ndim - 1, -1, -1):
        view.dims[axis], view.strides[axis] = tensor.shape[axis], view.nbytes
        if tensor.strides != NULL:
            view.strides[axis] = tensor.strides[axis] * ITEMSIZE[code]
            view.contiguous &= view.strides[axis] == view.nbytes or view.dims[axis] == 1
        view.nbytes *= view.dims[axis]
    view.contiguous |= not view.nbytes
    if view.data == NULL and view.nbytes:
        raise TypeError(f"this {type(view.array).__name__} has no memory behind it")
    if not on_host(tensor.device_type):
        view.device = device_of(view.kind, tensor.device_type, tensor.device_id, view.array)
    return 0


cdef inline object empty_ndarray(int ndim, int64_t *dims, int code):
    dtype = numpy_dtypes[code]
    if dtype is None:
        dtype = numpy_dtypes[code] = numpy_dtype(DTYPES[code])
    Py_INCREF(dtype)  # which PyArray_Empty steals
    return PyArray_Empty(ndim, <cnp.npy_intp *>dims, <void *>dtype, 0)


cdef object empty_like(object holder, int ndim, int64_t *dims, Array *found):
    """The holder of a new array of another's framework, dtype and device. It fills `found`."""
    if cnp.PyArray_CheckExact(holder):
        holder = empty_ndarray(ndim, dims, NUMPY_CODE[cnp.PyArray_TYPE(<cnp.ndarray>holder)])
        describe_plain(holder, found)
        return holder
    cdef View like = view_in(holder)
    cdef View view = empty(like.kind.adapter, ndim, dims, like.code, like.device)
    if like.kind.freeze is not None:
        view.freeze, view.like = like.kind.freeze, like.given
    view.describe(found)
    return view


cdef View empty(object adapter, int ndim, int64_t *dims, int code, object device):
    """A new, contiguous array, whose `value` is of the adapter's framework."""
    if adapter is NDARRAY.adapter:
        return read(empty_ndarray(ndim, dims, code))
    shape = tuple([dims[axis] for axis in range(ndim)])
    cdef View view = read(adapter.empty(shape, DTYPES[code], device))
    if view.stands_in or not view.contiguous or view.code != code:
        raise TypeError(f"{type(adapter).__name__} did not make a contiguous {DTYPES[code]} array")
    if adapter.immutable:
        view.freeze = adapter.freeze
    if view.device is CPU:
        prefer_huge_pages(view)
    return view


def new_array(adapter, tuple shape not None, dtype, device):
    """The View of a new, contiguous array."""
    cdef int64_t[MOST_DIMS] dims
    if len(shape) > MOST_DIMS:
        raise TypeError(f"an array has at most {MOST_DIMS} dimensions; this one has {len(shape)}")
    for axis in range(len(shape)):
        dims[axis] = shape[axis]
    return empty(adapter, len(shape), dims, code_of(dtype), device)


cdef void prefer_huge_pages(View view) noexcept:
    """As NumPy does: page faults on a large new array cost more than the copy that fills it."""
    if view.nbytes < 2 * HUGE_PAGE:
        return
    cdef uintptr_t mask = HUGE_PAGE - 1
    cdef uintptr_t start = (<uintptr_t>view.data + mask) & ~mask
    madvise(<void *>start, ((<uintptr_t>view.data + view.nbytes) & ~mask) - start, MADV_HUGEPAGE)


cpdef int pack(Buffer flat, View view) except -1:
    """Copy a host array's elements, in row-major order, to host memory."""
    return copy(flat, view.as_buffer(UINT8))


cpdef int unpack(View view, Buffer flat) except -1:
    return copy(view.as_buffer(UINT8), flat)
