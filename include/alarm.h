/* Tells a thread that never takes the GIL that a communicator has failed. It is private. */
#pragma once

#define ALARM_CAPSULE "anycomm.alarm.1"

typedef struct Alarm {
    _Atomic int raised;   /* by the runtime at a fault, or by a watchdog at a deadline */
    _Atomic int disarmed; /* the communicator is closing, and that thread minds its deadlines */
    /* Whether the hub has sent a fault that the runtime has yet to act on. It never blocks. */
    int (*fault_unread)(struct Alarm *);
} Alarm;
