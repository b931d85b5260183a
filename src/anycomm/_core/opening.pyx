"""The first step of a collective across hosts: the ranks compare signatures, and move small data.

Every collective takes the same hops (`_algorithms/hops.py`), so calls that differ still pair up. A
difference travels on as a flag, and so comes to light on each rank once all have made their calls.

A call's data is a table with a row for each destination, or one for all. A hop hands over the rows
of some destinations, which the peer joins to its own: end to end, or by the call's reduction.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from anycomm._core.buffer cimport AVG, BFLOAT16, FLOAT16, SUM, UINT8, allocate, host_buffer
from anycomm._core.call_log cimport Call
from anycomm._core.drivers cimport CARRIED, Arguments, Route
from anycomm._core.frames cimport Header, Link
from anycomm._core.kernels cimport combine, divide
from anycomm._core.operations cimport (
    EVERY_RANK, ONE_ROW, ROOT, SAME_ROWS, SAME_SHAPE, Operation,
)
from anycomm._core.steps cimport Steps

from anycomm._core.checker import CallsDiffer

cdef enum:
    MOST_CARRIED_BYTES = 128 << 10  # from here a round of its own costs less than two more copies

CARRIED_BYTES = MOST_CARRIED_BYTES

# Each is true of all the ranks that have been heard from.
cdef enum:
    AGREED = 1
    BLOCKING = 2  # they do nothing else until the call is over


@cython.final
cdef class Hop:
    def __init__(self, Link link not None, planned):
        self.link, self.peer = link, planned.peer
        self.peer_is_first, self.replaces = planned.peer_is_first, planned.replaces
        self.sends, self.receives = planned.sent is not None, planned.kept is not None
        if self.sends:
            self.sent = Run(planned.sent.start, planned.sent.stop)
        if self.receives:
            self.kept = Run(planned.kept.start, planned.kept.stop)


cdef inline bint has_row_for_each(Operation op) noexcept:
    return op.shape in (SAME_ROWS, ONE_ROW)


cdef inline void move(char *target, const char *source, size_t nbytes) noexcept:
    if nbytes and target != source:
        memcpy(target, source, nbytes)


@cython.final
cdef class Opening(Steps):
    """One channel's. It runs one collective at a time, in memory that lasts as long as it does."""

    def __init__(self, plan, int rank, Link between_hosts not None, Link within_host):
        self.hops = [Hop(within_host if hop.local else between_hosts, hop) for hop in plan.hops]
        self.destinations, self.sources, self.rounds = plan.destinations, plan.sources, plan.rounds
        self.rank, self.size, self.carries = rank, len(plan.sources), between_hosts.room > 0
        in_order = list(range(self.size))
        self.destinations_in_order = self.destinations == in_order
        self.sources_in_order = self.sources == in_order
        self.places = sorted(in_order, key=self.destinations.__getitem__)
        self.outgoing, self.incoming = between_hosts.new_slot(), between_hosts.new_slot()
        self.body, self.scratch, self.spare = [allocate(MOST_CARRIED_BYTES) for _ in range(3)]

    cdef bint can_carry(self, Operation op, Route *route, int64_t nbytes) noexcept:
        """`nbytes` is the size of the call's largest buffer."""
        if not self.carries or (route.reduction == AVG and route.code in (FLOAT16, BFLOAT16)):
            return False  # such a sum may overflow where the average does not
        if op.shape == SAME_SHAPE:  # all of it may cross in every round
            return nbytes * self.rounds <= MOST_CARRIED_BYTES
        if self.size == 2:  # only the peer's row moves, and no scratch memory is used
            return nbytes <= 2 * MOST_CARRIED_BYTES
        return nbytes <= MOST_CARRIED_BYTES // (self.size if op.shape == SAME_ROWS else 1)

    cdef int start(self, Operation op, Arguments *given, Call call) except -1:
        """Its steps write the result, if the call is carried. They raise if the ranks differ, and
        else leave in `given.block` whether all may block. `call` is None for a later round."""
        self.op, self.given, self.origin, self.call = op, given[0], given, call
        self.signature = 0 if call is None else call.signature
        self.flags = AGREED | (BLOCKING if given.block else 0)
        self.carrying, self.row_bytes = given.route.way == CARRIED, 0
        self.wanted = self.held = Run(0, self.size)
        self.hop, self.part = 0, SLOTS
        return self.load() if self.carrying else 0

    cdef object resume(self):
        cdef Py_ssize_t count = len(self.hops)
        cdef Header *theirs = <Header *>self.incoming.data
        cdef Hop hop
        while self.hop < count:
            hop = <Hop>self.hops[self.hop]
            if self.part == SLOTS:
                self.part = BODIES
                return self.swap_slots(hop)
            if self.part == BODIES:
                self.part = MERGE
                handle = self.swap_bodies(hop)
                if handle is not None:
                    return handle
            self.hop, self.part = self.hop + 1, SLOTS
            if hop.receives:
                self.flags &= theirs.flags if theirs.signature == self.signature else 0
                if not self.flags & AGREED:
                    self.carrying, self.row_bytes = False, 0
                if self.carrying:
                    self.merge(hop, self.hop == count)
            if self.hop == count:
                self.finish()
        return self

    cdef object swap_slots(self, Hop hop):
        cdef Header mine
        if hop.sends:
            nbytes = self.count_rows(hop.sent) * self.row_bytes
            mine = Header(self.signature, nbytes, self.row_bytes, self.flags)
            hop.link.fill(self.outgoing, &mine, self.first_row(hop.sent))
        return hop.link.swap(
            self.outgoing if hop.sends else None, self.incoming if hop.receives else None,
            hop.peer, True,
        )

    cdef object swap_bodies(self, Hop hop):
        cdef size_t mine = (<Header *>self.outgoing.data).nbytes if hop.sends else 0
        cdef size_t theirs = (<Header *>self.incoming.data).nbytes if hop.receives else 0
        cdef tuple sends = (), recvs = ()
        if mine > hop.link.room:
            sends = ((host_buffer(<char *>self.first_row(hop.sent), mine, UINT8, self), hop.peer),)
        if theirs > hop.link.room:
            recvs = ((self.body[:theirs], hop.peer),)
        return hop.link.driver.swap(sends, recvs) if sends or recvs else None

    cdef int finish(self) except -1:
        if not self.flags & AGREED:
            raise CallsDiffer(self.call)
        if self.call is not None:
            self.origin.block = (self.flags & BLOCKING) != 0
        return self.store() if self.carrying and self.given.out.nbytes else 0

    cdef inline int count_rows(self, Run run) noexcept:
        if has_row_for_each(self.op) or self.op.results == ROOT:
            return max(min(run.stop, self.wanted.stop) - max(run.start, self.wanted.start), 0)
        return 1

    cdef inline const char *first_row(self, Run run) noexcept:
        if has_row_for_each(self.op):
            return self.rows + (run.start - self.held.start) * self.row_bytes
        return self.rows

    @cython.cdivision(True)
    cdef int load(self) except -1:
        """A rank with no input has rows of no length."""
        cdef int place, rank
        cdef size_t nbytes = self.given.x.nbytes
        self.rows, self.row_bytes = self.given.x.data, nbytes
        if self.op.results == ROOT:
            place = self.places[self.given.root]
            self.wanted = Run(place, place + 1)
        if has_row_for_each(self.op):
            self.row_bytes = nbytes = nbytes // self.size
            if not self.destinations_in_order:
                for place, rank in enumerate(self.destinations):
                    move(self.spare.data + place * nbytes, self.rows + rank * nbytes, nbytes)
                self.rows = self.spare.data
        return 0

    cdef int merge(self, Hop hop, bint last) except -1:
        """Take in a peer's rows. The last hop writes the result, if that is in the right order."""
        cdef Header *header = <Header *>self.incoming.data
        cdef size_t their_bytes = header.row_bytes
        cdef char *theirs = self.body.data if header.nbytes > hop.link.room else <char *>&header[1]
        cdef const char *first = self.first_row(hop.kept)
        cdef const char *second = theirs
        cdef size_t first_bytes = self.row_bytes, second_bytes = their_bytes
        cdef int row, count = self.count_rows(hop.kept), reduction = self.given.route.reduction
        cdef char *target = self.scratch.data
        self.held = hop.kept
        if hop.replaces or (last and not self.given.out.nbytes):
            self.rows, self.row_bytes = theirs, their_bytes
            return 0
        if last and (self.sources_in_order or self.op.reducing):
            target = self.given.out.data
        else:
            self.scratch, self.spare = self.spare, self.scratch
        if hop.peer_is_first:  # both ends take the operands in one order, and so get the same bits
            first, second, first_bytes, second_bytes = second, first, second_bytes, first_bytes
        self.rows = target
        if self.op.reducing:
            reduction = SUM if reduction == AVG else reduction
            combine(target, first, second, count * their_bytes, self.given.route.code, reduction)
            return 0
        self.row_bytes = first_bytes + second_bytes
        for row in range(count):
            move(target + row * self.row_bytes, first + row * first_bytes, first_bytes)
            move(
                target + row * self.row_bytes + first_bytes, second + row * second_bytes,
                second_bytes,
            )
        return 0

    @cython.cdivision(True)
    cdef int store(self) except -1:
        cdef int place = self.places[self.rank], rank
        cdef const char *result = self.first_row(Run(place, place + 1))
        cdef char *out = self.given.out.data
        cdef size_t nbytes = self.given.out.nbytes, each = nbytes // self.size
        if self.sources_in_order or self.op.reducing or self.op.inputs != EVERY_RANK:
            move(out, result, nbytes)
        else:
            for place, rank in enumerate(self.sources):
                move(out + rank * each, result + place * each, each)
        if self.given.route.reduction == AVG:
            divide(out, nbytes, self.given.route.code, self.size)
        return 0
