"""The request of a collective, and how a fixed-shape one is prepared from its arguments."""

from span cimport Span
from wait cimport POLL_DONE, POLL_IDLE, POLL_MOVED

from anycomm._core.arguments cimport (
    check_rows, rank_of, reduction_of, result_of, source_of, target_of,
)
from anycomm._core.buffer cimport UINT8, Buffer, part, span_of
from anycomm._core.call_log cimport REFUSED, bare_call, new_call
from anycomm._core.checker cimport PEERS_READY, PENDING
from anycomm._core.drivers cimport (
    CARRIED, GENERIC, NATIVE, NOTHING, SUM_AND_DIVIDE, TWO_LEVEL, Arguments, Driver, Route, Way,
    takes,
)
from anycomm._core.health cimport OPEN
from anycomm._core.operations cimport (
    IN_PLACE, NO_ARRAY, ONE_ROW, ROOT, SAME_ROWS, Operation, includes, largest_buffer,
)
from anycomm._core.request cimport (
    GENERIC_PATH, NATIVE_PATH, RUNNING, TWO_LEVEL_PATH, Executor, Path, Request, reclaim,
    take_number,
)
from anycomm._core.staging cimport HOST_MEMORY, Staging, in_place_on
from anycomm._core.streams cimport Streams
from anycomm._core.view cimport Array, View, is_replacement, to_write, view_in

from anycomm._dtypes import REDUCTIONS
from anycomm._errors import CommError, traceback_of

cdef Span NO_SPAN = Span(NULL, 0, NULL)


cdef class Collective(Request):
    """A communicator's collectives share one queue, and run one at a time."""

    cdef void use_buffers(self, Buffer x, Buffer out) noexcept:
        self.x, self.out, self.arguments.x, self.arguments.out = x, out, span_of(x), span_of(out)

    cdef int enqueue(self) except -1:
        self.executor.collectives.push(self)
        return take_number(self.executor, self.call)

    cdef int announce(self) except -1:
        return self.executor.checker.announce(self.call, self.owner != NULL)

    cdef int run(self) except -1:
        if self.phase == RUNNING:
            return self.go_further()
        cdef bint alone = self.owner != NULL and not self.since
        cdef int verdict = self.executor.checker.collective(self.call, self.must_meet)
        # The others are usually a moment away, which is not worth a turn of the wait loop.
        while verdict == PENDING and alone and self.executor.checker.spin(self.call):
            verdict = self.executor.checker.collective(self.call, self.must_meet)
        if verdict == PENDING:
            return POLL_IDLE
        self.phase, self.arguments.block = RUNNING, verdict == PEERS_READY
        self.arguments.root = self.call.root
        handle = self.start()
        if handle is None:
            return self.go_further()
        self.handle = handle
        return POLL_MOVED

    cdef int go_further(self) noexcept:
        if self.further is None:
            return POLL_DONE
        self.handle, self.further = self.further, None
        return POLL_MOVED

    cdef object start(self):
        """It has been cleared. Gives a handle, or None if it is complete."""
        return self.executor.collective_driver.collective(
            self.op, &self.arguments, self.x, self.out,
            HOST_MEMORY if self.staging is None else self.staging.memory, self.call,
        )

    cdef void drop_buffers(self) noexcept:
        self.staging = self.x = self.out = None


cdef inline Collective new_collective(Executor executor, Operation op, bint blocking):
    cdef Collective request = <Collective>executor.spare_collective
    if not (blocking and reclaim(request)):
        request = Collective.__new__(Collective)
        request.executor = executor
        if blocking:
            executor.spare_collective = request
    request.op, request.arguments.x, request.arguments.out = op, NO_SPAN, NO_SPAN
    return request


cdef Collective prepare(Executor executor, Operation op, x, out, reduction, root, bint blocking):
    """Check the arguments against the table, choose the route, and give a request."""
    if op.shape == NO_ARRAY:
        return prepare_barrier(executor, op, blocking)
    cdef int rank = executor.rank, size = executor.size
    cdef int origin = rank_of(root, "root", size) if op.rooted else -1
    cdef bint reads = includes(op.inputs, rank, origin), writes = includes(op.results, rank, origin)
    cdef Array source, target
    source_holder = target_holder = None
    if writes and op.overlap == IN_PLACE and (out is None or out is x):
        target_holder = target_of(x, "x", executor.device, &target)
        if reads and is_replacement(target_holder):
            source_holder = source_of(x, "x", executor.device, &source)
        elif reads:
            source_holder, source = target_holder, target
    elif reads:
        source_holder = source_of(x, "x", executor.device, &source)
        if op.shape in (SAME_ROWS, ONE_ROW):
            check_rows(&source, size)
        if writes:
            target_holder = result_of(
                op, &source, source_holder, out, rank, size, executor.device, &target
            )
    else:
        target_holder = target_of(out, "out", executor.device, &target)

    # The array whose shape is the same on every rank.
    cdef Array *common = &target if op.inputs == ROOT and writes else &source
    cdef int how = reduction_of(reduction, common.code) if op.reducing else -1
    cdef Collective request = new_collective(executor, op, blocking)
    cdef Arguments *given = &request.arguments
    request.call = new_call(op, common.code, common.ndim, common.dims, how, origin, -1)
    if reads:
        request.x, given.x = source_holder, source.span
    if writes:
        request.out, given.out = target_holder, target.span
    request.nbytes = largest_buffer(op, given.x.nbytes, given.out.nbytes, size)
    executor.collective_driver.route(&given.route, op, common.code, how, request.nbytes)
    request.path = path_of(executor.collective_driver, given.route.way)
    if (
        (reads and not takes(executor.collective_driver, &source))
        or (writes and not takes(executor.collective_driver, &target))
    ):
        stage(request, not blocking)
    if writes:
        request.result = to_write(target_holder)
    elif op.overlap == IN_PLACE and not op.reducing:  # the root of a broadcast
        request.result = x
    return request


cdef Path path_of(Driver driver, Way way) noexcept:
    if way in (NATIVE, SUM_AND_DIVIDE):
        return NATIVE_PATH
    if driver.two_level is not None and way in (NOTHING, CARRIED, TWO_LEVEL):  # as its check does
        return TWO_LEVEL_PATH
    return GENERIC_PATH


cdef int stage(Collective request, bint aside) except -1:
    """Give the backend copies of the arrays that it can't use where they lie."""
    cdef bint in_place = request.x is request.out
    cdef View target = None if request.out is None else view_in(request.out)
    cdef View source = None if request.x is None or in_place else view_in(request.x)
    cdef Driver driver = request.executor.collective_driver
    cdef list views = [] if source is None else [source]
    if target is not None:
        views.append(target)
    cdef Staging staging = None
    blocker = None
    if driver.streams is not None and request.arguments.route.way == NATIVE:
        staging = in_place_on(driver.streams, views, aside, None)
    elif driver.streams is not None and request.op.reducing:
        blocker = reduction_on_host(driver.streams, &request.arguments.route, views[0])
    if staging is None:
        native = request.path == NATIVE_PATH
        staging = request.executor.staging_for(driver, views, native, aside, blocker)
    request.staging = staging
    out = None if target is None else staging.target(target, in_place)
    x = out if in_place else None if source is None else staging.source(source)
    request.use_buffers(x, out)
    return 0


cdef object reduction_on_host(Streams streams, Route *route, View view):
    """What to call a generic reduction that is being captured, if its framework has no kernel."""
    adapter = view.kind.adapter
    if route.way != GENERIC or view.device != streams.device:
        return None
    if streams.marker.capture_on(adapter.current_stream(view.device)):
        nothing = part(view.as_buffer(UINT8), 0, 0, route.code)
        if not adapter.reduce(nothing, nothing, REDUCTIONS[route.reduction]):
            return f"the {REDUCTIONS[route.reduction]} of {view.dtype}"


cdef Collective prepare_barrier(Executor executor, Operation op, bint blocking):
    cdef Driver driver = executor.collective_driver
    cdef Collective request = new_collective(executor, op, blocking)
    request.call, request.arguments.route.way = bare_call(op, -1, -1), NOTHING
    if not executor.checker.is_barrier:
        driver.route(&request.arguments.route, op, UINT8, -1, 0)
    request.path = path_of(driver, request.arguments.route.way)
    if driver.addresses_host:
        return request
    if driver.streams is not None and request.path == NATIVE_PATH:
        request.staging = in_place_on(driver.streams, [], not blocking, "a barrier")
    else:
        request.staging = executor.staging_for(driver, [], True, not blocking, "a barrier")
    if request.staging.use is not None:
        request.staging.use.settles = True
    return request


cdef Collective meeting(Executor executor, Operation op):
    """A collective that only waits until every rank has made it."""
    cdef Collective request = new_collective(executor, op, False)
    request.call, request.arguments.route.way = bare_call(op, -1, -1), NOTHING
    request.must_meet, request.path = True, GENERIC_PATH
    return request


cdef int check_turn(Executor executor) except -1:
    """Two threads' collectives would have no order that the other ranks could share."""
    if executor.collectives.last is not None and executor.collectives.last.blocking:
        last = executor.collectives.last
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
    if executor.size == 1 or executor.health.state != OPEN:
        return 0
    try:
        request = meeting(executor, op)
        request.call.signature, request.call.refusal = REFUSED, traceback_of(error)
    except BaseException as second:
        raise executor.fail(second, None, False)
    try:
        executor.submit(request, False)
    except CommError:
        pass  # the caller's own error comes first
    return 0
