from anycomm._core.message cimport Messages
from anycomm._core.operations cimport Operation
from anycomm._core.request cimport Executor

cdef Messages prepare_message(Executor executor, Operation op, array, peer, bint blocking)
cdef Messages prepare_exchange(Executor executor, sends, recvs, bint blocking)
cdef int check_own(Executor executor, int sends, int recvs, bint blocking) except -1
cdef object refuse_message(Executor executor, object error)
