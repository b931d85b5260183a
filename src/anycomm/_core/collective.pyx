"""The request of a collective, and how a fixed-shape one is prepared from its arguments."""

from wait cimport POLL_DONE, POLL_IDLE, POLL_MOVED

from anycomm._core.arguments cimport (
    check_rows, rank_of, reduction_of, result_of, source_of, target_of,
)
from anycomm._core.buffer cimport UINT8, Buffer, part
from anycomm._core.call_log cimport bare_call, new_call
from anycomm._core.checker cimport PEERS_READY, PENDING
from anycomm._core.drivers cimport NATIVE, NOTHING, SUM_AND_DIVIDE, Driver
from anycomm._core.health cimport OPEN
from anycomm._core.operations cimport (
    IN_PLACE, NO_ARRAY, ONE_ROW, ROOT, SAME_ROWS, Operation, includes, largest_buffer,
)
from anycomm._core.request cimport (
    CHECKING, GENERIC_PATH, NATIVE_PATH, RUNNING, Executor, Request, is_plain,
)
from anycomm._core.staging cimport HOST_MEMORY
from anycomm._core.view cimport View

from anycomm._device import CPU as _CPU
from anycomm._errors import CommError, traceback_of

cdef object CPU = _CPU


cdef class Collective(Request):
    """A communicator's collectives share one queue, and run one at a time."""

    cdef int enqueue(self) except -1:
        self.executor.collectives.push(self)
        return self.executor.number(self.call)

    cdef int announce(self) except -1:
        return self.executor.checker.announce(self.call, self.owner != NULL)

    cdef int run(self) except -1:
        if self.phase == RUNNING:
            return POLL_DONE
        cdef int verdict = self.executor.checker.collective(self.call, self.must_meet)
        if verdict == PENDING:
            return POLL_IDLE
        self.phase, self.block = RUNNING, verdict == PEERS_READY
        self.handle = self.executor.collective_driver.collective(
            self.op, &self.route, self.x, self.out, self.call.root,
            HOST_MEMORY if self.staging is None else self.staging.memory, self.block,
        )
        return POLL_DONE if self.handle is None else POLL_MOVED

    cdef void drop_buffers(self) noexcept:
        self.staging = self.x = self.out = None


cdef Collective prepare(Executor executor, Operation op, x, out, reduction, root):
    """Check the arguments against the table, and choose the route. It raises, or gives a request."""
    cdef int rank = executor.rank, size = executor.size
    cdef int origin = rank_of(root, "root", size) if op.rooted else -1
    cdef bint reads = includes(op.inputs, rank, origin), writes = includes(op.results, rank, origin)
    cdef View source = None, target = None
    if op.shape == NO_ARRAY:
        return prepare_barrier(executor, op)
    if writes and op.overlap == IN_PLACE and (out is None or out is x):
        target = target_of(x, "x", executor.device)
        source = target if reads else None
    elif reads:
        source = source_of(x, "x", executor.device)
        if op.shape in (SAME_ROWS, ONE_ROW):
            check_rows(source, size)
        if writes:
            target = result_of(op, source, out, rank, size, executor.device)
    else:
        target = target_of(out, "out", executor.device)

    # The array whose shape is the same on every rank.
    cdef View common = target if op.inputs == ROOT and writes else source
    cdef int how = reduction_of(reduction, common.code) if op.reducing else -1
    cdef Driver driver = executor.collective_driver
    cdef Collective request = Collective.__new__(Collective)
    request.executor, request.op = executor, op
    request.call = new_call(op, common.code, common.ndim, common.dims, how, origin, -1)
    request.nbytes = largest_buffer(
        op, source.nbytes if reads else -1, target.nbytes if writes else -1, size
    )
    driver.route(&request.route, op, common.code, how, request.nbytes)
    cdef bint native = request.route.way in (NATIVE, SUM_AND_DIVIDE)
    request.path = NATIVE_PATH if native else GENERIC_PATH
    if writes:
        request.result = target.given
    elif op.overlap == IN_PLACE and not op.reducing:  # the root of a broadcast
        request.result = x

    cdef int code = request.route.code
    if driver.addresses_host and is_plain(source, CPU) and is_plain(target, CPU):
        request.out = target.flat(code) if writes else None
        request.x = request.out if source is target else source.flat(code) if reads else None
    else:
        views = [view for view in (source, target) if view is not None]
        request.staging = staging = executor.staging_for(driver, views, native)
        request.out = as_dtype(staging.target(target, source is target), code) if writes else None
        if reads:
            request.x = request.out if source is target else as_dtype(staging.source(source), code)
    if writes:
        target.mark_written()
    return request


cdef inline Buffer as_dtype(Buffer data, int code):
    return data if data.code == code else part(data, 0, data.nbytes, code)


cdef Collective prepare_barrier(Executor executor, Operation op):
    cdef Driver driver = executor.collective_driver
    cdef Collective request = meeting(executor, op)
    request.must_meet = False
    if not executor.checker.is_barrier:
        driver.route(&request.route, op, UINT8, -1, 0)
        request.path = NATIVE_PATH if request.route.way == NATIVE else GENERIC_PATH
    if not driver.addresses_host:
        request.staging = executor.staging_for(driver, [], True)
        request.staging.wait_on_host()
    return request


cdef Collective meeting(Executor executor, Operation op):
    """A collective that only waits until every rank has made it."""
    cdef Collective request = Collective.__new__(Collective)
    request.executor, request.op, request.call = executor, op, bare_call(op, -1, -1)
    request.route.way, request.must_meet, request.path = NOTHING, True, GENERIC_PATH
    return request


cdef int check_turn(Executor executor) except -1:
    """Two threads' collectives would have no order that the other ranks could share."""
    cdef Request last = executor.collectives.last
    if last is not None and last.blocking:
        raise RuntimeError(
            f"another thread is in {executor.health.describe(last.call)}; one thread at a time may "
            "make collectives on a communicator, so give each its own with split"
        )
    return 0


cdef int refuse(Executor executor, Operation op, object error) except -1:
    """Count a collective that raised before it was submitted, whatever the exception.

    The call still counts on this rank, so its next call can't pair with the others' current one.
    Refused calls match each other and nothing else, so if every rank refuses, all may go on.
    """
    cdef Collective request
    cdef bint raised = executor.health.raised
    if executor.size == 1 or executor.health.state != OPEN:
        return 0
    try:
        request = meeting(executor, op)
        request.call.signature, request.call.refusal = 0, traceback_of(error)
    except BaseException as second:
        raise executor.fail(second, None, False)
    try:
        executor.submit(request)
    except CommError:
        executor.health.raised = raised  # the caller's own error comes first
    return 0
