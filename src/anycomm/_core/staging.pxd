from anycomm._core.buffer cimport Buffer
from anycomm._core.streams cimport Streams, StreamUse
from anycomm._core.view cimport View


cdef class Memory:
    cdef public object device, stream

    cpdef Buffer allocate(self, Py_ssize_t nbytes)
    cpdef copy(self, Buffer dst, Buffer src)
    cpdef Buffer upload(self, Buffer data)


cdef class Staging:
    cdef public Memory memory
    cdef public StreamUse use  # if the call runs on a stream
    cdef public bint crosses_devices
    cdef list loads, stores

    cpdef Buffer source(self, View view)
    cpdef Buffer target(self, View view, bint keep)
    cpdef object load(self)
    cpdef object deliver(self)


cdef Memory HOST_MEMORY
cdef Buffer pooled(Py_ssize_t nbytes)
cdef Staging in_place_on(Streams streams, list views, bint aside, blocker)
