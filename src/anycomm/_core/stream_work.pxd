from anycomm._core.call_log cimport Call
from anycomm._core.request cimport Executor, Request


cdef object start_aside(Request request)
cdef int await_launch(Executor executor, Call call, double limit, object handle) except -1
