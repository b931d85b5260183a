"""Checkers compare the ranks' calls, and say when a call may go to the backend."""

from anycomm._core.call_log cimport Call

cdef enum:
    FLUSH_CALLS = 4096


class CallsDiffer(Exception):
    """Its arguments are this rank's calls that don't match. Health turns it into the diagnosis."""


cdef class Checker:
    """The interface, and the checker of a rank that is alone.

    Only `record` and `sleep` are called without the communicator's lock. Each lane's calls are put
    to it in order, and a call is not asked about again once it has been cleared.
    """

    cdef int record(self, Call call) except -1:
        """The call has just been numbered."""
        return 0

    cdef int announce(self, Call call, bint blocking) except -1:
        """A collective is next to run. With `blocking`, a thread does nothing else until then."""
        return 0

    cdef int collective(self, Call call, bint must_meet) except -1:
        """The Verdict on the collective last announced. Raises CallsDiffer."""
        return CLEARED

    cdef int message(self, Call call, bint empty) except -1:
        """The Verdict on a message to or from another rank. Raises CallsDiffer."""
        return CLEARED

    cdef int posted(self, Call call) except -1:
        """A cleared message has been given to the backend."""
        return 0

    cdef bint spin(self, Call call) noexcept:
        """Poll for a few microseconds at most; true if the call's verdict may have changed."""
        return False

    cdef bint sleep(self, Call call, double seconds, double idle) except -1:
        """Sleep until the verdict on a pending call may have changed; false if it can't."""
        return False

    def flush(self):
        """Send the hub whatever it has yet to compare."""

    def release(self):
        """No thread is using the checker, and none will."""


cdef class BackgroundChecker(Checker):
    """The hub compares signatures while the calls run. The runtime adds `flush` and `wait`.

    Calling threads append to `unsent`, and the monitor thread takes from it and writes `verified`,
    all under the GIL.
    """

    def __init__(self, bint holds, bint connects_lazily, bint supervised, bint blocking):
        self.unsent, self.verified, self.records = [], {}, True
        # Blocking on another host risks an uninterruptible wait, so only a library that must does.
        self.when_held = PEERS_READY if blocking else CLEARED
        self.holds_collectives = self.holds_messages = holds
        # NCCL connects at the first call of each kind, and blocks there, out of a deadline's reach.
        # Such a call is held until its peers have come. A supervised backend connects on a thread
        # of its own, and only its collectives are held, so that they don't connect if they differ.
        self.connected = set() if connects_lazily else None
        self.holds_first_messages = connects_lazily and not supervised

    cdef int record(self, Call call) except -1:
        self.unsent.append(call)
        return 0

    cdef int hold(self, Call call) except -1:
        if self.verified.get(call.lane, 0) > call.number:
            return CLEARED
        if self.unsent:
            self.flush()
        return PENDING

    cdef int keep_pace(self) except -1:
        """Calls wait for a hub that has stopped reading, and so reach their deadlines."""
        if self.backlogged or len(self.unsent) >= FLUSH_CALLS:
            self.flush()
        return PENDING if self.backlogged else CLEARED

    cdef int collective(self, Call call, bint must_meet) except -1:
        kind = None
        if self.connected is not None:
            kind = call.op if call.root < 0 else (call.op, call.root)
        if must_meet or self.holds_collectives or (kind is not None and kind not in self.connected):
            if self.hold(call) == PENDING:
                return PENDING
            if kind is not None:
                self.connected.add(kind)
            return CLEARED
        return self.keep_pace()

    cdef int message(self, Call call, bint empty) except -1:
        if self.holds_messages or (self.holds_first_messages and call.lane not in self.connected):
            if self.hold(call) == PENDING:
                return PENDING
            if self.holds_first_messages and not empty:
                self.connected.add(call.lane)
            return self.when_held
        return self.keep_pace()

    cdef bint sleep(self, Call call, double seconds, double idle) except -1:
        self.wait(call, seconds)
        return True
