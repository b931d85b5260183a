"""Files that live in memory and have no name."""

from cpython.exc cimport PyErr_SetFromErrno


cdef extern from "<unistd.h>":
    long syscall(long number, ...)


cdef extern from "<sys/syscall.h>":
    long SYS_memfd_create


cdef enum:
    CLOSE_ON_EXEC = 1  # MFD_CLOEXEC, which older C libraries don't define


def create(bytes label):
    # A Python that was built for an old C library, as conda's and uv's are, has no os function.
    cdef long descriptor = syscall(SYS_memfd_create, <const char *>label, CLOSE_ON_EXEC)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor
