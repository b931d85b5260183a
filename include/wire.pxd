from libc.stdint cimport uintptr_t

cdef extern from "wire.h" nogil:
    const char *WIRE_CAPSULE
    ctypedef struct Wire:
        int (*start)(Wire *, int, char *, int, int, uintptr_t *) noexcept nogil
        int (*test)(uintptr_t *, int *) noexcept nogil
        int (*probe)(Wire *, int, int *) noexcept nogil
        void (*nudge)() noexcept nogil
        uintptr_t channel
