"""Lets a backend's own thread learn of a fault while no Python thread can run.

The monitor leaves the hub's messages in its socket until it has acted on them. So a fault is always
either there to be seen, or has raised the alarm.
"""

cimport cython
from alarm cimport ALARM_CAPSULE, Alarm as AlarmState
from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport strtol
from libc.string cimport strchr, strlen

from anycomm._control import protocol

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_PEEK, MSG_DONTWAIT
    Py_ssize_t recv(int, void *, size_t, int)

cdef extern from "<string.h>" nogil:
    void *memmem(const void *, size_t, const void *, size_t)

cdef enum:
    PEEKED_BYTES = 65536

# How a fault's frame starts, up to its kind. In a JSON string these quotes would be escaped.
cdef bytes PREFIX = protocol.encode({"t": "fault", "fault": []})[4:-2]


cdef struct Listener:
    AlarmState state
    int socket, size
    const char *prefix
    const char *members  # a flag for each rank of the job


cdef bint concerns(Listener *listener, char *ranks) noexcept nogil:
    """`ranks` is at the bracket that opens a fault's list of them. An empty one means all."""
    cdef char *end = ranks
    cdef long rank
    if ranks[1] == b"]":
        return True
    while end[0] == b"[" or end[0] == b",":
        rank = strtol(end + 1, &end, 10)
        if end[0] and 0 <= rank < listener.size and listener.members[rank]:
            return True
    return False


cdef int fault_unread(AlarmState *state) noexcept nogil:
    cdef Listener *listener = <Listener *>state
    cdef char[PEEKED_BYTES + 1] unread
    cdef Py_ssize_t length = recv(listener.socket, unread, PEEKED_BYTES, MSG_PEEK | MSG_DONTWAIT)
    cdef char *at = unread
    if length <= 0:
        return length == 0  # the hub has ended
    unread[length] = 0
    while True:
        at = <char *>memmem(at, unread + length - at, listener.prefix, strlen(listener.prefix))
        at = NULL if at == NULL else strchr(at + strlen(listener.prefix), b"[")
        if at == NULL or concerns(listener, at):
            return at != NULL


@cython.final
cdef class Alarm:
    """One communicator's. `members` are its ranks in a job of `size`."""

    cdef Listener listener
    cdef bytearray members
    cdef readonly object capsule

    def __init__(self, int socket, members, int size):
        self.members = bytearray(size)
        for member in members:
            self.members[member] = True
        self.listener.state.fault_unread = fault_unread
        self.listener.socket, self.listener.size = socket, size
        self.listener.prefix, self.listener.members = PREFIX, self.members
        self.capsule = PyCapsule_New(&self.listener.state, ALARM_CAPSULE, NULL)

    def sound(self):
        self.listener.state.raised = True

    def disarm(self):
        """Only `sound` raises it from now on."""
        self.listener.state.disarmed = True

    def fault_unread(self):
        return fault_unread(&self.listener.state) != 0
