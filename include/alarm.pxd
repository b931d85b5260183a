cdef extern from "alarm.h" nogil:
    const char *ALARM_CAPSULE

    ctypedef struct Alarm:
        int raised, disarmed
        int (*fault_unread)(Alarm *) noexcept nogil
