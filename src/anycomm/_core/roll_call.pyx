"""How `rebuild` finds, without the hub, that every rank is there and none wants a change."""

cimport cython

from anycomm._core.call_log cimport bare_call, mix
from anycomm._core.collective cimport Collective, prepare, refuse
from anycomm._core.drivers cimport NOTHING
from anycomm._core.operations cimport ALL_REDUCE, BARRIER, REBUILD
from anycomm._core.request cimport Executor

import numpy as np

from anycomm._core.shared_check import SharedChecker

cdef object NO = np.zeros(1, np.int32), YES = np.ones(1, np.int32)


@cython.final
cdef class CheckOnly(Collective):
    """The shared check finds whether all ranks are blocking, and that bit can carry the answer."""

    cdef bint asks

    cdef int announce(self) except -1:
        return self.executor.checker.announce(self.call, not self.asks)


cdef bint anyone_asks(Executor executor, bint asks, object timeout) except -1:
    """Collective. Whether any rank gave a true `asks`."""
    cdef Collective request
    cdef CheckOnly check = None
    # A rank that comes after the others have given up could still finish one round, from what
    # they left in the channel. It can't finish a second.
    try:
        request = prepare(executor, BARRIER, None, None, None, None, True)
        name(request, timeout)
    except BaseException as error:
        refuse(executor, REBUILD, error)
        raise
    executor.run(request, False)
    request = None  # so that the executor can use it again
    try:
        if type(executor.checker) is SharedChecker:
            request = check = CheckOnly.__new__(CheckOnly)
            check.executor, check.op, check.asks = executor, REBUILD, asks
            check.call, check.arguments.route.way = bare_call(REBUILD, -1, -1), NOTHING
        else:
            if executor.answer is None:
                executor.answer = NO.copy()
            given = YES if asks else NO
            request = prepare(executor, ALL_REDUCE, given, executor.answer, "max", None, True)
        name(request, timeout)
    except BaseException as error:
        raise executor.fail(error, None, False)
    executor.run(request, False)
    return bool(executor.answer) if check is None else not check.arguments.block


cdef int name(Collective request, object timeout) except -1:
    """It pairs with no call of the program's, and errors show it as the one that was made."""
    request.call.label = "rebuild()"
    request.call.signature = mix(request.call.signature, REBUILD.signature) | 1
    return request.set_timeout(timeout)
