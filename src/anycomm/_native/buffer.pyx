"""Reads where an array's memory is, and hands it on as a Buffer."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memmove
from posix.mman cimport MADV_HUGEPAGE, madvise

import numpy as np

from anycomm._device import CPU as _CPU, Device
from anycomm._dtypes import DTYPES as _DTYPES

cnp.import_array()

cdef extern from "dlpack.h":
    ctypedef struct DLTensor:
        void *data
        int32_t device_type, device_id, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset
    ctypedef struct DLManaged:
        DLTensor tensor
        void *context
        void (*deleter)(DLManaged *) noexcept
    ctypedef struct DLVersioned:
        uint32_t major
        uint64_t flags
        DLTensor tensor
    ctypedef struct DLExchange:
        uint32_t major
        int (*describe)(void *, DLTensor *) except -1

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_EXTENSION = 12
    DL_READ_ONLY = 1

cdef object CPU = _CPU
cdef tuple DTYPES = _DTYPES
cdef dict CODES = {name: code for code, name in enumerate(DTYPES)}
cdef int[15] ITEMSIZE = [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16]
cdef int[15] DL_CODE = [6, 0, 0, 0, 0, 1, 1, 1, 1, 2, 4, 2, 2, 5, 5]
cdef int[24] NUMPY_CODE
for _number in range(24):
    NUMPY_CODE[_number] = -1
for _letter in "?bBhHiIlLqQefdFD":
    NUMPY_CODE[np.dtype(_letter).num] = CODES[np.dtype(_letter).name]


cdef int code_of(object dtype) except -1:
    code = CODES.get(dtype)
    if code is None:
        raise unsupported(dtype)
    return code


cdef object unsupported(object dtype):
    return TypeError(
        f"dtype {dtype} is not supported; convert to one of {', '.join(DTYPES)}, "
        "or use the object calls"
    )


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Buffer:
    """Flat, contiguous memory that keeps its owner alive."""

    def __init__(self, uintptr_t address, Py_ssize_t nbytes, *, owner, dtype="uint8", device=CPU):
        self.code = code_of(dtype)
        if nbytes < 0 or nbytes % ITEMSIZE[self.code]:
            raise ValueError(f"{nbytes} bytes is not a whole number of {dtype} elements")
        self.data = <char *>address
        self.nbytes = nbytes
        self.device = CPU if device == CPU else Device(device)
        self.owner = owner

    @property
    def address(self):
        return <uintptr_t>self.data

    @property
    def count(self):
        return self.nbytes // ITEMSIZE[self.code]

    @property
    def dtype(self):
        return DTYPES[self.code]

    def view(self, dtype):
        """The same memory as another dtype."""
        return part(self, 0, self.nbytes, code_of(dtype))

    def __getitem__(self, slice bytes not None):
        start, stop, step = bytes.indices(self.nbytes)
        if step != 1:
            raise ValueError("a Buffer's slices are contiguous")
        return part(self, start, max(stop - start, 0), self.code)

    def __getbuffer__(self, Py_buffer *view, int flags):
        if self.device is not CPU:
            raise BufferError(f"this Buffer is on {self.device}; read it through DLPack")
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, 0, flags)

    def __dlpack_device__(self):
        if self.device is CPU:
            return DL_CPU, 0
        return (DL_CUDA if self.device.kind == "cuda" else DL_EXTENSION), self.device.index

    def __dlpack__(self, **options):
        device_type, device_id = self.__dlpack_device__()
        cdef DLManaged *managed = <DLManaged *>calloc(1, sizeof(DLManaged) + 2 * sizeof(int64_t))
        if managed == NULL:
            raise MemoryError
        cdef DLTensor *tensor = &managed.tensor
        tensor.data = self.data
        tensor.device_type, tensor.device_id = device_type, device_id
        tensor.code, tensor.bits, tensor.lanes = DL_CODE[self.code], 8 * ITEMSIZE[self.code], 1
        tensor.ndim = 1
        tensor.shape = <int64_t *>(managed + 1)
        tensor.strides = tensor.shape + 1
        tensor.shape[0], tensor.strides[0] = self.nbytes // ITEMSIZE[self.code], 1
        Py_INCREF(self)
        managed.context = <void *>self
        managed.deleter = release
        return PyCapsule_New(managed, "dltensor", release_unused)

    def __repr__(self):
        return f"<Buffer {self.dtype}[{self.count}] on {self.device}>"


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil


cdef void release(DLManaged *managed) noexcept nogil:
    if Py_IsInitialized():  # a library's thread may let go after the interpreter has
        with gil:
            Py_DECREF(<object>managed.context)
    free(managed)


cdef void release_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        release(<DLManaged *>PyCapsule_GetPointer(capsule, "dltensor"))


cdef Buffer host_buffer(char *data, int64_t nbytes, int code, object owner):
    cdef Buffer made = Buffer.__new__(Buffer)
    made.data, made.nbytes, made.code, made.device, made.owner = data, nbytes, code, CPU, owner
    return made


cdef Buffer part(Buffer whole, Py_ssize_t start, Py_ssize_t nbytes, int code):
    if nbytes % ITEMSIZE[code]:
        raise ValueError(f"{nbytes} bytes is not a whole number of {DTYPES[code]} elements")
    cdef Buffer made = host_buffer(whole.data + start, nbytes, code, whole.owner)
    made.device = whole.device
    return made


def wrap(data):
    """A Buffer over contiguous bytes, such as a bytes object that will only be read."""
    view = memoryview(data)
    cdef const unsigned char[::1] flat = view
    cdef Py_ssize_t nbytes = flat.shape[0]
    return host_buffer(<char *>&flat[0] if nbytes else NULL, nbytes, UINT8, view)


def allocate(cnp.npy_intp nbytes):
    array = cnp.PyArray_EMPTY(1, &nbytes, cnp.NPY_UINT8, 0)
    return host_buffer(<char *>cnp.PyArray_DATA(array), nbytes, UINT8, array)


def copy(Buffer dst not None, Buffer src not None):
    """Copy between host buffers of one size."""
    if dst.nbytes != src.nbytes or dst.device is not CPU or src.device is not CPU:
        raise ValueError(f"can't copy {src!r} to {dst!r}")
    if dst.data == src.data or not dst.nbytes:
        return
    if dst.nbytes < 65536:
        memmove(dst.data, src.data, dst.nbytes)
    else:
        with nogil:
            memmove(dst.data, src.data, dst.nbytes)


def prefer_huge_pages(Buffer fresh not None):
    """Page faults on a large new array cost several times the copy that fills it."""
    cdef uintptr_t huge = 2 << 20
    cdef uintptr_t start = (<uintptr_t>fresh.data + huge - 1) & ~(huge - 1)
    cdef uintptr_t stop = (<uintptr_t>fresh.data + fresh.nbytes) & ~(huge - 1)
    if fresh.device is CPU and stop > start:
        madvise(<void *>start, stop - start, MADV_HUGEPAGE)


@cython.final
cdef class Kind:
    """How to read one array type. `export` and `written` are None where they would do nothing."""

    def __init__(self, array_type, name, adapter, memory, export, written):
        self.name, self.adapter, self.memory = name, adapter, memory
        self.export, self.written = export, written
        capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
        cdef DLExchange *exchange
        if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            exchange = <DLExchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
            if exchange.major == 1 and exchange.describe != NULL:
                self.exchange = exchange


cdef dict kinds = {}
cdef object classify = None


def classify_with(function):
    """Set the function that gives the Kind of a type, and forget its earlier answers."""
    global classify
    classify = function
    kinds.clear()


cdef Kind kind_of(object array):
    kind = kinds.get(type(array))
    if kind is None:
        kind = kinds[type(array)] = classify(type(array))
    return <Kind>kind


def kind(array):
    return kind_of(array)


cdef object read(object array, Kind kind, Span *span):
    """Fill `span`, and give what keeps it valid; None if the adapter won't export the array."""
    cdef DLTensor tensor
    cdef DLVersioned *versioned
    if kind.export is not None:
        exported = kind.export(array)
        if exported is None:
            return None
        if type(exported) is not type(array):
            kind = kind_of(exported)
        array = exported
    if cnp.PyArray_Check(array):
        read_ndarray(array, span)
        return array
    if kind.exchange != NULL:
        (<DLExchange *>kind.exchange).describe(<void *>array, &tensor)
        read_tensor(&tensor, span, array)
        return array
    if not hasattr(array, "__dlpack__"):
        try:
            view = memoryview(array)
        except TypeError:
            raise TypeError(
                f"expected an array, got {type(array).__name__}; "
                "wrap it with numpy.asarray, or use the object calls"
            ) from None
        array = np.asarray(array if isinstance(array, np.generic) else view)
        read_ndarray(array, span)
        span.readonly |= view.readonly
        return array
    # The capsule is never marked as consumed, so its own destructor releases the tensor.
    options = {} if on_host(array.__dlpack_device__()[0]) else {"stream": -1}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        read_tensor(&versioned.tensor, span, array)
        span.readonly = versioned.flags & DL_READ_ONLY
    else:
        read_tensor(&(<DLManaged *>PyCapsule_GetPointer(capsule, "dltensor")).tensor, span, array)
    return capsule, array


cdef inline bint on_host(int device_type) noexcept:
    return device_type in (DL_CPU, 3, 11)  # the others are pinned host memory


cdef int read_ndarray(object ndarray, Span *span) except -1:
    cdef cnp.ndarray array = <cnp.ndarray>ndarray
    cdef int number = cnp.PyArray_TYPE(array), axis
    if number < 24:
        span.code = NUMPY_CODE[number]
    else:
        span.code = BFLOAT16 if array.dtype.type.__name__ == "bfloat16" else -1
    if span.code < 0 or not cnp.PyArray_ISNOTSWAPPED(array):
        raise unsupported(array.dtype)
    span.data = <char *>cnp.PyArray_DATA(array)
    span.ndim = cnp.PyArray_NDIM(array)
    span.shape = <int64_t *>cnp.PyArray_DIMS(array)
    span.strides = <int64_t *>cnp.PyArray_STRIDES(array)
    span.unit = 1
    span.nbytes = ITEMSIZE[span.code]
    for axis in range(span.ndim):
        span.nbytes *= span.shape[axis]
    span.contiguous = cnp.PyArray_ISCARRAY_RO(array)  # aligned too
    span.readonly = not cnp.PyArray_ISWRITEABLE(array)
    span.device_type, span.device_id = DL_CPU, 0
    return 0


cdef int read_tensor(DLTensor *tensor, Span *span, object array) except -1:
    cdef int code, axis
    cdef int64_t count = 1
    for code in range(DTYPE_COUNT):
        if DL_CODE[code] == tensor.code and 8 * ITEMSIZE[code] == tensor.bits and tensor.lanes == 1:
            break
    else:
        raise unsupported(getattr(array, "dtype", f"{tensor.code}:{tensor.bits}"))
    span.code, span.unit = code, ITEMSIZE[code]
    span.data = <char *>tensor.data + tensor.byte_offset
    span.ndim, span.shape, span.strides = tensor.ndim, tensor.shape, tensor.strides
    span.contiguous = <uintptr_t>span.data & (min(span.unit, 8) - 1) == 0
    for axis in range(span.ndim - 1, -1, -1):
        if span.strides != NULL and span.shape[axis] != 1 and span.strides[axis] != count:
            span.contiguous = False
        count *= span.shape[axis]
    span.contiguous |= count == 0
    span.nbytes = count * span.unit
    span.readonly = False
    span.device_type = DL_CPU if on_host(tensor.device_type) else tensor.device_type
    span.device_id = tensor.device_id
    if span.data == NULL and count:
        raise TypeError(f"this {type(array).__name__} has no memory behind it")
    return 0


@cython.final
cdef class View:
    """An array's layout. `buffer` starts at its first element, and is its data if contiguous."""

    cdef readonly object array, dtype, device, strides
    cdef readonly tuple shape
    cdef readonly Kind kind
    cdef readonly Buffer buffer
    cdef readonly bint contiguous, readonly


def view(array):
    """The array's View; None if its adapter won't export it."""
    cdef Span span
    cdef Kind kind = kind_of(array)
    owner = read(array, kind, &span)
    if owner is None:
        return None
    cdef View made = View.__new__(View)
    made.array, made.kind, made.dtype = array, kind, DTYPES[span.code]
    made.shape = tuple([span.shape[axis] for axis in range(span.ndim)])
    made.contiguous, made.readonly = span.contiguous, span.readonly
    if not span.contiguous and span.strides != NULL:
        made.strides = tuple([span.strides[axis] * span.unit for axis in range(span.ndim)])
    made.buffer = host_buffer(span.data, span.nbytes, UINT8, owner)
    if span.device_type != DL_CPU:
        made.buffer.device = device_of(kind, span.device_id, array)
    made.device = made.buffer.device
    return made


cdef dict devices = {}


cdef object device_of(Kind kind, int index, object array):
    if kind.memory is None:
        raise TypeError(
            f"no plugin handles device arrays of type {type(array).__name__}; "
            "convert it with from_dlpack in torch, Paddle or CuPy"
        )
    key = kind.memory, index
    if key not in devices:
        devices[key] = Device(f"{kind.memory}:{index}")
    return devices[key]
