from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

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
        void (*deleter)(DLVersioned *) noexcept
        uint64_t flags
        DLTensor tensor
    ctypedef struct DLExchange:
        uint32_t major
        int (*export_managed)(void *, DLVersioned **) except -1
        int (*describe)(void *, DLTensor *) except -1

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_EXTENSION = 12
    DL_COMPLEX = 5  # a dtype's code
    DL_READ_ONLY = 1
    DL_COPIED = 2  # so a write would not reach the array
