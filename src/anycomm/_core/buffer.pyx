"""Flat memory, as backends are given it."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from span cimport Span, copy_whole

from dlpack cimport DL_CPU, DL_CUDA, DL_EXTENSION, DLManaged, DLTensor

from anycomm._device import CPU as _CPU, Device
from anycomm._dtypes import ALL_DTYPES, FLOAT8, ITEMSIZE as _ITEMSIZE

cnp.import_array()

cdef object CPU = _CPU
cdef tuple DTYPES = ALL_DTYPES
cdef dict CODES = {name: code for code, name in enumerate(DTYPES)}
ITEMSIZE = [_ITEMSIZE[name] for name in DTYPES]
CUDA_TYPE = DL_CUDA
DL_CODE = [6, 0, 0, 0, 0, 1, 1, 1, 1, 2, 4, 2, 2, 5, 5, 7, 8, 9, 10, 11, 12, 13, 14, -1]

cdef enum:
    DLPACK_KINDS = 16

cdef signed char[DLPACK_KINDS][32] DLPACK_CODE  # by kind and item size
memset(DLPACK_CODE, -1, sizeof(DLPACK_CODE))
for _number in range(DTYPE_COUNT):
    if DL_CODE[_number] >= 0:
        DLPACK_CODE[DL_CODE[_number]][ITEMSIZE[_number]] = _number


cdef int dlpack_code(DLTensor *tensor) noexcept:
    """-1 for a dtype that is not supported."""
    if tensor.lanes != 1 or tensor.bits & 7 or tensor.code >= DLPACK_KINDS:
        return -1
    return DLPACK_CODE[tensor.code][tensor.bits >> 3]


cdef int code_of(object dtype) except -1:
    code = CODES.get(dtype)
    if code is None:
        raise unsupported(dtype)
    return code


cdef object unsupported(object dtype):
    names = ", ".join([name for name in DTYPES if name not in FLOAT8])
    return TypeError(
        f"dtype {dtype} is not supported; convert to one of {names} or a float8, "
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
        return (CUDA_TYPE if self.device.kind == "cuda" else DL_EXTENSION), self.device.index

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


cpdef Buffer allocate(Py_ssize_t nbytes):
    """Uninitialised host memory."""
    if nbytes <= 4096:  # quicker to make than an array, and as well aligned
        small = PyBytes_FromStringAndSize(NULL, nbytes)
        return host_buffer(PyBytes_AS_STRING(small), nbytes, UINT8, small)
    cdef cnp.npy_intp length = nbytes
    array = cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0)
    return host_buffer(<char *>cnp.PyArray_DATA(array), nbytes, UINT8, array)


cpdef int copy(Buffer dst, Buffer src) except -1:
    """Copy between host buffers of one size."""
    if dst.nbytes != src.nbytes or dst.device is not CPU or src.device is not CPU:
        raise ValueError(f"can't copy {src!r} to {dst!r}")
    cdef Span to = span_of(dst), source = span_of(src)
    if dst.nbytes < RELEASE_GIL_BYTES:
        copy_whole(&to, &source)
    else:
        with nogil:
            copy_whole(&to, &source)
    return 0
