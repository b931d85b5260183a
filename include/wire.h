/* How the executor sends slots on a backend that is built along with it, and keeps it moving.

   This is private, and no part of the plugin API. Such a backend has a `_wire` capsule, and a
   `_check` that raises for a code other than 0. Its transfers match those of its `post`, in order.
   As in MPI, a receive's length is only the most that it has room for. */
#ifndef ANYCOMM_WIRE_H
#define ANYCOMM_WIRE_H

#include <stdint.h>

#define WIRE_CAPSULE "anycomm.Wire"

/* None of these blocks, or needs the GIL. One thread at a time calls those that give a code. */
typedef struct Wire {
    int (*start)(struct Wire *, int sending, char *data, int nbytes, int peer, uintptr_t *request);
    int (*test)(uintptr_t *request, int *finished);
    int (*probe)(struct Wire *, int peer, int *found); /* for a message that has no receive */
    /* A library may hold back what a peer needs, even of work that is complete here, until it is
       next called. This is such a call, for any thread at any time. */
    void (*nudge)(void);
    uintptr_t channel; /* the backend's own */
} Wire;

#endif
