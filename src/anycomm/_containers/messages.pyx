"""A send, a receive or an exchange of containers: one request, with a message for each round."""

cimport cython
from span cimport Span

from anycomm._containers.leaves cimport Leaves, leaves_of
from anycomm._containers.plan cimport Plan, Round, plan_for
from anycomm._containers.ties cimport find_ties
from anycomm._containers.tree cimport Tree
from anycomm._core.buffer cimport Buffer, span_of
from anycomm._core.call_log cimport Call, new_call
from anycomm._core.drivers cimport Driver
from anycomm._core.message cimport Messages, new_messages, queue_of
from anycomm._core.message_arguments cimport check_own
from anycomm._core.operations cimport Operation
from anycomm._core.request cimport Executor
from anycomm._core.results cimport deferred_list
from anycomm._core.staging cimport HOST_MEMORY, Staging, pooled
from anycomm._core.steps cimport steps_of
from anycomm._core.stream_work cimport await_launch
from anycomm._core.view cimport Array

cdef enum:
    LARGE_BYTES = 64 << 10  # messages overlap, so one more costs less than a collective's round


@cython.final
cdef class Packing(Staging):
    """Fills and empties a request's buckets, within the staging of its leaves if they have one."""

    cdef Staging inner

    cpdef object load(self):
        if self.inner is None:
            return self.copy_all(self.loads, True)
        return steps_of(self.load_staged())

    cpdef object deliver(self):
        self.copy_all(self.stores, False)
        return None if self.inner is None else self.inner.deliver()

    def load_staged(self):
        yield self.inner.load()
        self.copy_all(self.loads, True)
        if self.use is None:  # a library that knows no streams needs its buffers ready
            yield from self.memory.settle()

    cdef object copy_all(self, list buckets, bint packing):
        cdef Round round
        for round, leaves, bucket in buckets:
            round.copy(leaves, bucket, self.memory, packing)


def prepare(Executor executor, list items, bint blocking, bint listed):
    """Each item is an Operation, its container or array, that argument's name, and the peer.

    With `listed` the result is the list of what is received, as in an exchange.
    """
    cdef Driver driver = executor.message_driver
    cdef Operation op
    cdef Leaves leaves
    cdef list arguments = [], messages = [], results = []
    cdef int[2] own = [0, 0]  # the receives from this rank itself, and the sends to it
    cdef bint suits = True, receives = False
    for op, given, name, peer in items:
        leaves = leaves_of(Tree(given, name), executor.device, not op.sending)
        queue_of(executor, peer, op.sending).check_unreserved()
        arguments.append(leaves)
        parts = messages_of(op, leaves, peer)
        messages += parts
        own[op.sending] += len(parts) if peer == executor.rank else 0
        suits &= leaves.suits(driver)
        receives |= not op.sending
    if receives:
        find_ties(arguments, False)
    check_own(executor, own[True], own[False], blocking)
    for leaves in arguments:
        if leaves.written:
            results.append(leaves.result())

    cdef Packing packing = Packing.__new__(Packing)
    packing.loads, packing.stores = [], []
    if not suits:
        stage(packing, executor, arguments, messages[0][0], not blocking)
    cdef Messages request = new_messages(executor, blocking)
    for call, leaves, round in messages:
        add(request, packing, call, leaves, round)
    if packing.inner is not None or packing.loads or packing.stores:
        request.staging = packing
    request.result = deferred_list(results) if listed else results[0] if results else None
    return request


cdef list messages_of(Operation op, Leaves leaves, int peer):
    """Each one's Call, Leaves and Round. Where there is nothing to move, one has no Round."""
    cdef Plan plan = plan_for(leaves, LARGE_BYTES, False)
    cdef Array *array = leaves.arrays
    if leaves.tree.structure.is_bare:  # it matches an array that is sent or received by itself
        call = new_call(op, array.code, array.ndim, array.dims, -1, -1, peer)
        return [(call, leaves, plan.rounds[0] if plan.rounds else None)]
    return [(plan.new_call(op, -1, -1, peer), leaves, round) for round in plan.rounds or (None,)]


cdef int stage(Packing packing, Executor executor, list arguments, Call call, bint aside) except -1:
    """Some leaf is on a device, or the backend is."""
    cdef Driver driver = executor.message_driver
    cdef Leaves leaves
    cdef list views = [leaves.views() for leaves in arguments]
    if driver.streams is not None:  # copies would overtake the messages that are connecting
        await_launch(executor, call, 0, driver.streams.marker.launching())
    cdef Staging inner = executor.staging_for(driver, sum(views, []), True, aside, None)
    for leaves, own in zip(arguments, views):
        leaves.stage(inner, own, False)
    packing.inner, packing.memory, packing.use = inner, inner.memory, inner.use
    packing.crosses_devices = inner.crosses_devices
    return 0


cdef int add(Messages request, Packing packing, Call call, Leaves leaves, Round round) except -1:
    cdef Buffer bucket
    cdef Span span = Span(NULL, 0, NULL)
    cdef bint takes_strided = request.executor.message_driver.takes_strided
    holder = leaves if round is None else round.where(leaves, takes_strided, False, &span)
    # Receives that are in flight together must not share memory.
    if holder is not None and not (
        leaves.written and round is not None and round.count == 1
        and leaves.ties[round.first] != round.first
    ):
        return request.add(call, span, holder)
    if packing.memory is HOST_MEMORY:
        bucket = pooled(round.nbytes)
    else:
        bucket = packing.memory.allocate(round.nbytes)
    (packing.stores if leaves.written else packing.loads).append((round, leaves, bucket))
    return request.add(call, span_of(bucket), bucket)
