"""A collective on a container: one checked call, which runs a round for each part of its plan."""

cimport cython
from libc.string cimport memcpy
from wait cimport POLL_DONE

from anycomm._containers.leaves cimport Leaves, given_results, leaves_of, new_results
from anycomm._containers.plan cimport Plan, Round, plan_for
from anycomm._containers.ties cimport find_ties
from anycomm._containers.tree cimport Tree
from anycomm._core.arguments cimport rank_of, reduction_of
from anycomm._core.buffer cimport FLOAT32, UINT8, Buffer, allocate, part, span_of
from anycomm._core.call_log cimport Call
from anycomm._core.collective cimport Collective, path_of, reduction_on_host
from anycomm._core.drivers cimport Arguments, Driver, Route
from anycomm._core.operations cimport BROADCAST, IN_PLACE, STACKED, Operation, includes
from anycomm._core.request cimport NATIVE_PATH, Executor
from anycomm._core.staging cimport HOST_MEMORY, Memory, pooled
from anycomm._core.steps cimport poll, steps_of

cdef enum:
    LEAST_LARGE_BYTES = 4096


@cython.final
cdef class ContainerCollective(Collective):
    """Its first round carries the check, so nothing is written before the ranks agree."""

    cdef Plan plan
    cdef Leaves sources, targets   # the same object in place; None for what this rank lacks
    cdef int reduction, rows       # `rows` is how many a result has for each leaf of an input
    cdef Memory memory
    cdef Call unchecked            # the call, until a round has carried it
    cdef Buffer bucket, rows_bucket

    cdef object start(self):
        self.unchecked = self.call
        self.memory = HOST_MEMORY if self.staging is None else self.staging.memory
        steps = steps_of(self.rounds())
        return None if poll(steps) == POLL_DONE else steps

    def rounds(self):
        cdef Driver driver = self.executor.collective_driver
        cdef Leaves targets = self.targets
        cdef Buffer table = None
        cdef Round round
        cdef int position, tie
        cdef bint on_host = driver.addresses_host and not driver.stream_ordered
        if self.op is BROADCAST and self.plan.has_twins and on_host:
            table = self.table_of_ties()
            yield self.start_round(UINT8, table.nbytes, HOST_MEMORY)
        for round in self.plan.rounds:
            if table is not None and round.count == 1:
                tie = (<int *>table.data)[round.first]
                if tie != round.first:
                    self.copy_result(round.first, tie)
                    continue
            unpacks = self.load(round)
            if self.memory is not HOST_MEMORY and not driver.stream_ordered:
                yield from self.memory.settle()
            yield self.start_round(round.code, round.nbytes * self.rows, self.memory)
            if unpacks:
                round.copy(targets, self.out, self.memory, False)
        if self.unchecked is not None:  # there is nothing to move
            yield self.start_round(UINT8, 0, self.memory)
        if self.op.reducing and targets is not None and targets is not self.sources:
            for position in range(targets.count):
                self.copy_result(position, self.sources.ties[position])

    cdef Buffer table_of_ties(self):
        """The root says which of its leaves are tied, so that a large one travels only once."""
        cdef Buffer table = allocate(len(self.plan.leaves) * sizeof(int))
        if self.sources is None:
            self.use_buffers(None, table)
        else:
            memcpy(table.data, self.sources.ties, table.nbytes)
            self.use_buffers(table, None)
        return table

    cdef int copy_result(self, int position, int origin) except -1:
        """Give a leaf the result of an earlier one, unless it is tied to any."""
        cdef Leaves targets = self.targets
        if targets is not None and position != origin and targets.ties[position] == position:
            self.memory.copy(targets.buffer_at(position), targets.buffer_at(origin))
        return 0

    cdef bint load(self, Round round) except -1:
        """Point the arguments at the round's leaves, or a bucket; true if the result is in one."""
        cdef bint stacked = self.op.shape == STACKED
        cdef bint takes_strided = self.executor.collective_driver.takes_strided
        cdef Arguments *given = &self.arguments
        cdef Buffer packed = None
        self.use_buffers(None, None)
        if self.sources is not None:
            self.x = round.where(self.sources, takes_strided, stacked, &given.x)
            if self.x is None:
                self.bucket = self.with_room(self.bucket, round, 1)
                self.x = packed = part(self.bucket, 0, round.nbytes, UINT8)
                given.x = span_of(packed)
                round.copy(self.sources, packed, self.memory, True)
        if self.targets is None:
            return False
        if self.targets is self.sources:
            self.out, given.out = self.x, given.x
            return packed is not None
        self.out = round.where(self.targets, takes_strided, stacked, &given.out)
        if self.out is not None:
            return False
        if packed is None or stacked:
            self.rows_bucket = self.with_room(self.rows_bucket, round, self.rows)
            packed = part(self.rows_bucket, 0, round.nbytes * self.rows, UINT8)
        self.out, given.out = packed, span_of(packed)
        return True

    cdef Buffer with_room(self, Buffer bucket, Round round, int rows):
        if bucket is not None and bucket.nbytes >= round.nbytes * rows:
            return bucket
        cdef Py_ssize_t nbytes = max(round.nbytes, self.plan.bucket_bytes) * rows
        return pooled(nbytes) if self.memory is HOST_MEMORY else self.memory.allocate(nbytes)

    cdef object start_round(self, int code, Py_ssize_t nbytes, Memory memory):
        cdef Driver driver = self.executor.collective_driver
        cdef Call call = self.unchecked
        self.unchecked = None
        driver.route(&self.arguments.route, self.op, code, self.reduction, nbytes)
        return driver.collective(self.op, &self.arguments, self.x, self.out, memory, call)

    cdef void drop_buffers(self) noexcept:
        Collective.drop_buffers(self)
        self.sources = self.targets = self.bucket = self.rows_bucket = self.memory = None


def prepare(Executor executor, Operation op, x, out, reduction, root, bint blocking):
    """As `collective.prepare` does for an array."""
    cdef Driver driver = executor.collective_driver
    cdef int rank = executor.rank, size = executor.size
    cdef int origin = rank_of(root, "root", size) if op.rooted else -1
    cdef bint reads = includes(op.inputs, rank, origin), writes = includes(op.results, rank, origin)
    cdef ContainerCollective request = ContainerCollective.__new__(ContainerCollective)
    cdef Tree tree = Tree(x, "x")
    cdef Leaves sources = None, targets = None
    if writes and op.overlap == IN_PLACE and (out is None or out is x):
        targets = leaves_of(tree, executor.device, True)
        if reads:
            sources = leaves_of(tree, executor.device, False) if targets.has_new else targets
    else:
        sources = leaves_of(tree, executor.device, False)
        if writes and out is None:
            targets = new_results(op, sources, size, executor.device)
        elif writes:
            targets = given_results(op, sources, out, rank, size, executor.device)
    cdef list arguments = [] if sources is None or sources is targets else [sources]
    if targets is not None:
        arguments.append(targets)
    find_ties(arguments, len(arguments) == 2)

    request.executor, request.op = executor, op
    request.sources, request.targets = sources, targets
    request.rows = size if op.shape == STACKED else 1
    cdef Py_ssize_t large_bytes = max(driver.round_bytes // request.rows, LEAST_LARGE_BYTES)
    cdef Plan plan = plan_for(arguments[0], large_bytes, op.reducing)
    request.plan, request.nbytes = plan, plan.nbytes * request.rows
    request.reduction = reduction_of_all(reduction, plan, arguments[0]) if op.reducing else -1
    request.call = plan.new_call(op, request.reduction, origin, -1)
    if writes:
        request.result = targets.result()
    elif op is BROADCAST:
        request.result = x
    if not ((<Leaves>arguments[0]).suits(driver) and (<Leaves>arguments[-1]).suits(driver)):
        stage(request, arguments, not blocking)
    return request


cdef int reduction_of_all(object name, Plan plan, Leaves leaves) except -1:
    cdef int reduction = reduction_of(name, FLOAT32)  # which takes every one
    for code, position in plan.dtypes.items():
        try:
            reduction_of(name, code)
        except ValueError as error:
            raise ValueError(f"{leaves.name_of(position)}: {error}") from None
    return reduction


cdef int stage(ContainerCollective request, list arguments, bint aside) except -1:
    """Some leaf is on a device, or the backend is."""
    cdef Driver driver = request.executor.collective_driver
    cdef Leaves leaves
    cdef list views = [leaves.views() for leaves in arguments]
    cdef Round round
    cdef Route route
    blocker = None
    for round in request.plan.rounds:
        driver.route(&route, request.op, round.code, request.reduction, round.nbytes * request.rows)
        request.path = max(request.path, path_of(driver, route.way))
        if driver.streams is not None and request.op.reducing:
            blocker = blocker or reduction_on_host(driver.streams, &route, views[0][round.first])
    native = request.path == NATIVE_PATH
    request.staging = request.executor.staging_for(driver, sum(views, []), native, aside, blocker)
    for leaves, own in zip(arguments, views):
        leaves.stage(request.staging, own, leaves is request.sources)
    return 0
