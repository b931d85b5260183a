# cython: binding=True
"""The Communicator. Each method prepares a request, and hands it to the executor."""

cimport cython
from wait cimport clock_now

from anycomm._core.arguments cimport seconds_of
from anycomm._core.clock cimport running_time
from anycomm._core.collective cimport check_turn, meeting, prepare, refuse
from anycomm._core.first_ready cimport probe as probe_sources
from anycomm._core.health cimport OPEN
from anycomm._core.message_arguments cimport prepare_exchange, prepare_message, refuse_message
from anycomm._core.operations cimport (
    ALL_GATHER, ALL_GATHER_OBJECT, ALL_GATHER_V, ALL_REDUCE, ALL_TO_ALL, ALL_TO_ALL_V, BARRIER,
    BROADCAST, BROADCAST_OBJECT, GATHER, GATHER_OBJECT, REBUILD, RECV, REDUCE, REDUCE_SCATTER,
    SCATTER, SCATTER_OBJECT, SEND, SPLIT, Operation,
)
from anycomm._core.request cimport Executor, Request
from anycomm._core.roll_call cimport anyone_asks
from anycomm._core.stream_work cimport start_aside
from anycomm._core.view cimport is_container

import operator

from anycomm._errors import CommError


cdef class Calls:
    """The steps that all calls of one kind share.

    Between entering a method and submitting its request, any exception goes to `refuse` or
    `refuse_message`. After that it goes to `Executor.fail`. So the ranks stay in step.
    """

    cdef Executor executor
    cdef object objects
    cdef readonly object _lifecycle

    def __init__(self, Executor executor not None, objects, lifecycle):
        self.executor, self.objects, self._lifecycle = executor, objects, lifecycle

    @cython.final
    cdef inline object run(self, Request request, bint async_op):
        if async_op and self.executor.collective_driver.stream_ordered:
            return start_aside(request)
        return self.executor.run(request, async_op)

    @cython.final
    cdef object collective(self, Operation op, x, out, reduction, root, async_op, timeout):
        cdef Request request
        cdef bint asynchronous
        self.executor.check_open()
        try:
            asynchronous = async_op
            check_turn(self.executor)
            if op.takes_containers and is_container(x):
                request = self.executor.container_collective(
                    self.executor, op, x, out, reduction, root, not asynchronous
                )
            else:
                request = prepare(self.executor, op, x, out, reduction, root, not asynchronous)
            request.set_timeout(timeout)
        except BaseException as error:
            refuse(self.executor, op, error)
            raise
        return self.run(request, asynchronous)

    @cython.final
    cdef object object_collective(self, Operation op, given, root, arrays, out, timeout):
        cdef Request request
        self.executor.check_open()
        try:
            check_turn(self.executor)
            request = self.objects.prepare(op, given, root, arrays, out, timeout)
        except BaseException as error:
            refuse(self.executor, op, error)
            raise
        return self.executor.run(request, False).open()

    @cython.final
    cdef object message(self, Operation op, array, peer, bint async_op, timeout):
        cdef Request request
        self.executor.check_open()
        try:
            request = prepare_message(self.executor, op, array, peer, not async_op)
            request.set_timeout(timeout)
        except BaseException as error:
            raise refuse_message(self.executor, error)
        return self.run(request, async_op)


class Communicator(Calls):
    """A group of ranks and the calls among them. `init`, `adopt`, `connect` and `split` make one.

    Arrays may be of any framework, and results are of `x`'s framework, dtype and device. Calls
    that take no rows also take nested mappings, lists and tuples of arrays and scalars. A scalar or
    an immutable array is never written: the result has a new one in its place. With `async_op=True`
    a call gives a `Work`. `timeout` is in seconds; None is the communicator's.
    """

    __module__ = "anycomm"

    @property
    def rank(Calls self):
        """This process's number, from 0."""
        return self.executor.rank

    @property
    def size(Calls self):
        """The number of ranks."""
        return self.executor.size

    @property
    def local_rank(Calls self):
        """This process's number among the job's processes on its host."""
        return self._lifecycle.local_rank

    @property
    def backend(Calls self):
        """The backend's name."""
        return self._lifecycle.backend

    @property
    def device(Calls self):
        """Where the backend works: "cpu", or such as "cuda:0"."""
        return self.executor.device

    @property
    def previous_ranks(Calls self):
        """For each rank, its rank before the last `rebuild`, or None for a newcomer."""
        return self._lifecycle.previous_ranks

    def __repr__(self):
        return f"<Communicator rank {self.rank} of {self.size}, {self.backend} on {self.device}>"

    # Fixed-shape collectives

    def barrier(Calls self, *, async_op=False, timeout=None):
        """Return once every rank has called it."""
        return self.collective(BARRIER, None, None, None, None, async_op, timeout)

    def broadcast(Calls self, x, root=0, *, async_op=False, timeout=None):
        """Fill `x` with the root's, and return it."""
        return self.collective(BROADCAST, x, None, None, root, async_op, timeout)

    def all_gather(Calls self, x, *, out=None, async_op=False, timeout=None):
        """Every rank's `x`, stacked: shape `(size, *x.shape)`."""
        return self.collective(ALL_GATHER, x, out, None, None, async_op, timeout)

    def gather(Calls self, x, root=0, *, out=None, async_op=False, timeout=None):
        """As `all_gather` on the root; elsewhere None, and `out` is not used."""
        return self.collective(GATHER, x, out, None, root, async_op, timeout)

    def scatter(Calls self, x, root=0, *, out, async_op=False, timeout=None):
        """Fill `out` with this rank's row of the root's `x`. The other ranks pass None."""
        return self.collective(SCATTER, x, out, None, root, async_op, timeout)

    def all_to_all(Calls self, x, *, out=None, async_op=False, timeout=None):
        """Row i of `x` goes to rank i, and row i of the result came from it."""
        return self.collective(ALL_TO_ALL, x, out, None, None, async_op, timeout)

    def all_reduce(Calls self, x, op="sum", *, out=None, async_op=False, timeout=None):
        """Reduce over the ranks, into `x` or, leaving `x` alone, into `out`."""
        return self.collective(ALL_REDUCE, x, out, op, None, async_op, timeout)

    def reduce(Calls self, x, op="sum", root=0, *, out=None, async_op=False, timeout=None):
        """As `all_reduce` on the root; elsewhere None, and nothing is written."""
        return self.collective(REDUCE, x, out, op, root, async_op, timeout)

    def reduce_scatter(Calls self, x, op="sum", *, out=None, async_op=False, timeout=None):
        """This rank's row of `x`, reduced over the ranks."""
        return self.collective(REDUCE_SCATTER, x, out, op, None, async_op, timeout)

    # Uneven collectives and objects

    def all_gather_v(Calls self, x, *, timeout=None):
        """Every rank's `x`, as a list. Shapes may differ between ranks."""
        return self.object_collective(ALL_GATHER_V, x, None, None, None, timeout)

    def all_to_all_v(Calls self, parts, *, timeout=None):
        """`parts[i]` goes to rank i, and item i of the result came from it. Shapes may differ."""
        return self.object_collective(ALL_TO_ALL_V, parts, None, None, None, timeout)

    def all_gather_object(Calls self, obj, *, out=None, arrays=None, timeout=None):
        """Every rank's object, as a list. `out`'s contents are replaced, and it is returned.

        In all the object calls, `arrays` names the framework in which to rebuild arrays.
        """
        return self.object_collective(ALL_GATHER_OBJECT, obj, None, arrays, out, timeout)

    def broadcast_object(Calls self, obj, root=0, *, arrays=None, timeout=None):
        """The root's object. Without `arrays`, the root gets back the very one it gave."""
        return self.object_collective(BROADCAST_OBJECT, obj, root, arrays, None, timeout)

    def gather_object(Calls self, obj, root=0, *, arrays=None, timeout=None):
        """On the root, every rank's object; elsewhere None."""
        return self.object_collective(GATHER_OBJECT, obj, root, arrays, None, timeout)

    def scatter_object(Calls self, objs, root=0, *, arrays=None, timeout=None):
        """This rank's item of the root's list. The other ranks pass None."""
        return self.object_collective(SCATTER_OBJECT, objs, root, arrays, None, timeout)

    # Messages

    def send(Calls self, x, dst, *, timeout=None):
        """Send `x`. It may wait for the receiver; on return `x` is free to reuse."""
        return self.message(SEND, x, dst, False, timeout)

    def recv(Calls self, out, src, *, timeout=None):
        """Fill `out` with the next message from `src`, and return it."""
        return self.message(RECV, out, src, False, timeout)

    def isend(Calls self, x, dst, *, timeout=None):
        """Start a `send`, and give its Work."""
        return self.message(SEND, x, dst, True, timeout)

    def irecv(Calls self, out, src, *, timeout=None):
        """Start a `recv`, and give its Work."""
        return self.message(RECV, out, src, True, timeout)

    def exchange(Calls self, sends=(), recvs=(), *, async_op=False, timeout=None):
        """Post pairs of `(array, peer)` together, and return the received arrays."""
        cdef Request request
        cdef bint asynchronous
        self.executor.check_open()
        try:
            asynchronous = async_op
            request = prepare_exchange(self.executor, sends, recvs, not asynchronous)
            request.set_timeout(timeout)
        except BaseException as error:
            raise refuse_message(self.executor, error)
        return self.run(request, asynchronous)

    def probe(Calls self, sources=None, *, block=True, timeout=None):
        """A rank of `sources`, by default any, whose next message or object is waiting.

        Ranks that have one take turns. Without `block`, it gives None if there is none.
        """
        return probe_sources(self.executor, sources, block, timeout)

    def send_object(Calls self, obj, dst, *, timeout=None):
        """Send any object that can be pickled."""
        self.objects.message(True, obj, dst, None, timeout)

    def recv_object(Calls self, src, *, arrays=None, timeout=None):
        """The next object from `src`."""
        return self.objects.message(False, None, src, arrays, timeout)

    # Groups

    def split(Calls self, color, key=None, *, timeout=None):
        """A communicator of the ranks with this `color`, ordered by `key` and then by rank."""
        return self._split(color, key, timeout, 2)

    def _split(Calls self, color, key, timeout, channels):
        cdef Request request
        self.executor.check_open()
        try:
            check_turn(self.executor)
            self.executor.prepare_to_block(self.executor.collective_driver, "split")
            color = None if color is None else integer(color, "color")
            key = self.executor.rank if key is None else integer(key, "key")
            request = meeting(self.executor, SPLIT)
            request.set_timeout(timeout)
        except BaseException as error:
            refuse(self.executor, SPLIT, error)
            raise
        self.executor.run(request, False)
        try:
            return self._lifecycle.split(request.call, color, key, timeout, channels)
        except BaseException as error:
            raise self.executor.fail(error, request, False)

    def rebuild(Calls self, *, min_size=1, timeout=None):
        """A communicator of the living ranks, in their order, followed by waiting newcomers.

        Collective among the living. It waits until there are `min_size`, and leaves out a rank
        that doesn't come in time. This communicator is then closed; but if nobody is lost, nobody
        is waiting and it is not broken, the result is this one itself.
        """
        cdef Executor executor = self.executor
        cdef double began = running_time(clock_now())
        cdef bint asks, told = executor.health.raised
        if not self._lifecycle.can_rebuild:
            raise self._lifecycle.refusal_to_rebuild()
        try:
            if executor.health.state == OPEN:
                check_turn(executor)
            seconds_of(timeout)
            if type(min_size) is not int or min_size < 1:
                min_size = least_size(min_size)
            asks = min_size > executor.size or executor.health.newcomers_wait
        except BaseException as error:
            refuse(executor, REBUILD, error)
            raise
        if executor.health.state == OPEN:
            try:
                executor.check_open()
                if not anyone_asks(executor, asks, timeout):
                    return self
            except CommError:
                pass
        return self._lifecycle.rebuild(min_size, timeout, began, told) or self

    def close(Calls self, *, timeout=None):
        """Finish outstanding work, settle the checks and release the backend. Collective."""
        seconds_of(timeout)
        self._lifecycle.close(timeout)

    def abort(Calls self, reason="no reason given"):
        """Break this communicator: the other ranks raise `RemoteError` with the reason."""
        self._lifecycle.abort(reason)

    def __enter__(self):
        return self

    def __exit__(Calls self, kind, error, traceback):
        self._lifecycle.leave(error)


cdef object least_size(value):
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"min_size is a number of ranks; got {value!r}")
    if (size := int(operator.index(value))) < 1:
        raise ValueError(f"min_size must be at least 1; got {size}")
    return size


cdef object integer(value, str name):
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is an integer or None; got {value!r}")
    return int(operator.index(value))
