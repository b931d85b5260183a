"""Prepares the request of a send, a receive or an exchange from its arguments."""

from anycomm._core.arguments cimport check_apart, item_name, rank_of, source_of, target_of
from anycomm._core.buffer cimport Buffer, allocate, span_of
from anycomm._core.call_log cimport new_call
from anycomm._core.drivers cimport Driver, takes
from anycomm._core.message cimport Messages, Transfer, new_messages, queue_of
from anycomm._core.operations cimport RECV, SEND, Operation
from anycomm._core.request cimport Executor
from anycomm._core.results cimport deferred_list
from anycomm._core.staging cimport Staging, in_place_on
from anycomm._core.stream_work cimport await_launch
from anycomm._core.view cimport Array, is_container, to_write, view_in

from collections.abc import Iterable

from anycomm._errors import is_interruption

cdef list SENDS = ["sends[{}]"], SEND_PEERS = ["the peer of sends[{}]"]
cdef list RECVS = ["recvs[{}]"], RECV_PEERS = ["the peer of recvs[{}]"]


cdef inline int add_array(Messages request, Operation op, Array *array, holder, int peer) except -1:
    request.add(new_call(op, array.code, array.ndim, array.dims, -1, -1, peer), array.span, holder)
    return request.last.queue.check_unreserved()


cdef int stage(Messages request, bint aside) except -1:
    """Give the backend copies of the arrays that it can't use where they lie."""
    cdef Driver driver = request.executor.message_driver
    cdef Staging staging = None
    cdef list views = []
    cdef Buffer data
    cdef Transfer transfer = request.first
    while transfer is not None:
        views.append(view_in(transfer.holder))
        transfer = transfer.sibling
    if driver.streams is not None and request.unposted == request.unfinished:  # none to itself
        staging = in_place_on(driver.streams, views, aside, None)
    if staging is not None:
        staging.use.deferrable = staging.use.aside and not staging.use.capture
    else:
        if driver.streams is not None:  # copies would overtake the messages that are connecting
            await_launch(request.executor, request.call, 0, driver.streams.marker.launching())
        staging = request.executor.staging_for(driver, views, True, aside, None)
    request.staging = staging
    transfer = request.first
    for view in views:
        data = staging.source(view) if transfer.queue.sending else staging.target(view, False)
        transfer.span, transfer.holder = span_of(data), data
        transfer = transfer.sibling
    return 0


cdef Messages prepare_message(Executor executor, Operation op, array, peer, bint blocking):
    cdef int other = rank_of(peer, "dst" if op.sending else "src", executor.size)
    cdef Array found
    if is_container(array):
        items = [(op, array, "x" if op.sending else "out", other)]
        return executor.container_messages(executor, items, blocking, False)
    if op.sending:
        holder = source_of(array, "x", executor.device, &found)
    else:
        holder = target_of(array, "out", executor.device, &found)
    if other == executor.rank:
        check_own(executor, op.sending, not op.sending, blocking)
    cdef Messages request = new_messages(executor, blocking)
    add_array(request, op, &found, holder, other)
    if not takes(executor.message_driver, &found):
        stage(request, not blocking)
    if not op.sending:
        request.result = to_write(holder)
    return request


cdef tuple pairs_in(object pairs, str name):
    if type(pairs) is list:
        return tuple(<list>pairs)
    if not isinstance(pairs, tuple) and not isinstance(pairs, Iterable):
        raise TypeError(f"{name} is a list of (array, peer) pairs")
    return tuple(pairs)


cdef inline int peer_in(object pair, Operation op, Py_ssize_t index, int size) except -1:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{op.name}s is a list of (array, peer) pairs")
    return rank_of(pair[1], item_name(SEND_PEERS if op.sending else RECV_PEERS, index), size)


cdef bint has_container(tuple pairs) except -1:
    for pair in pairs:
        if isinstance(pair, (tuple, list)) and pair and is_container(pair[0]):
            return True
    return False


cdef list named_pairs(Operation op, tuple pairs, int size):
    """One argument of an exchange, for `container_messages`."""
    cdef list names = SENDS if op.sending else RECVS
    peers = [peer_in(pair, op, index, size) for index, pair in enumerate(pairs)]
    return [(op, pairs[at][0], item_name(names, at), peer) for at, peer in enumerate(peers)]


cdef int add_pairs(
    Messages request, Operation op, tuple pairs, Array *arrays, list results
) except -1:
    """Add one argument of an exchange, and describe its arrays. Gives how many name this rank."""
    cdef Executor executor = request.executor
    cdef Py_ssize_t index
    cdef int peer, own = 0
    for index in range(len(pairs)):
        peer = peer_in(pairs[index], op, index, executor.size)
        array = pairs[index][0]
        if op.sending:
            holder = source_of(array, item_name(SENDS, index), executor.device, &arrays[index])
        else:
            holder = target_of(array, item_name(RECVS, index), executor.device, &arrays[index])
            results.append(to_write(holder))
        add_array(request, op, &arrays[index], holder, peer)
        own += peer == executor.rank
    return own


cdef Messages prepare_exchange(Executor executor, sends, recvs, bint blocking):
    cdef tuple outward = pairs_in(sends, "sends"), inward = pairs_in(recvs, "recvs")
    if has_container(outward) or has_container(inward):
        items = named_pairs(SEND, outward, executor.size)
        items += named_pairs(RECV, inward, executor.size)
        return executor.container_messages(executor, items, blocking, True)
    cdef int count = len(outward) + len(inward), index
    cdef Array[8] few
    cdef Array *arrays = few
    if count > 8:
        many = allocate(count * sizeof(Array))
        arrays = <Array *>many.data
    cdef Messages request = new_messages(executor, blocking and count > 0)
    cdef list results = []
    cdef int to_self = add_pairs(request, SEND, outward, arrays, results)
    cdef int from_self = add_pairs(request, RECV, inward, arrays + len(outward), results)
    request.result = deferred_list(results)
    check_own(executor, to_self, from_self, blocking)
    check_apart(arrays, count, len(outward))
    for index in range(count):
        if not takes(executor.message_driver, &arrays[index]):
            stage(request, not blocking)
            break
    return request


cdef int check_own(Executor executor, int sends, int recvs, bint blocking) except -1:
    """A call that must finish before it returns needs a match for its messages to this rank."""
    if not (sends or recvs) or not (blocking or executor.message_driver.stream_ordered):
        return 0
    cdef Py_ssize_t surplus = sends - recvs
    surplus += queue_of(executor, executor.rank, True).length
    surplus -= queue_of(executor, executor.rank, False).length
    if surplus and (sends if surplus > 0 else recvs):
        raise ValueError(
            f"rank {executor.rank} is its own peer, with nothing to match the message, so the call "
            "could never return; put the send and the receive in one exchange"
        )
    return 0


cdef object refuse_message(Executor executor, object error):
    """What to raise for an exception that came before a message was submitted.

    A bad argument sends nothing, and leaves the communicator usable. An interruption breaks it:
    the program may go on to its next message, which the peer would take for this one.
    """
    try:
        if not is_interruption(error):
            return error
    except BaseException as second:
        error = second
    return executor.fail(error, None, False)
