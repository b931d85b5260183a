/* Chooses between two copies through shared memory and one copy by the kernel, by timing both.

   Which is quicker depends on the processor, on whether the cores share a cache, and on the
   traffic, and a virtual machine's cores move while it runs. */
#ifndef ANYCOMM_COPY_CHOICE_H
#define ANYCOMM_COPY_CHOICE_H

#include <stddef.h>

/* For less, the system call and its handshake cost more than a second copy. */
#define SINGLE_COPY_BYTES (64 << 10)
#define SIZE_CLASSES 12 /* a factor of 2 each */

typedef struct {
    float seconds[2]; /* for each byte, with two copies and with one; 0 until it has been tried */
    unsigned calls;
} CopyChoice;

static inline CopyChoice *choice_for(CopyChoice classes[SIZE_CLASSES], size_t nbytes) {
    int index = __builtin_clzl(SINGLE_COPY_BYTES) - __builtin_clzl(nbytes);
    return &classes[index < SIZE_CLASSES ? index : SIZE_CLASSES - 1];
}

/* Now and then the slower way gets a few more tries, since the first finds the caches cold. */
static inline int prefers_single_copy(CopyChoice *choice) {
    int quicker = choice->seconds[1] < choice->seconds[0];
    return choice->calls++ % 48 / 3 == 1 ? !quicker : quicker;
}

/* A time may include a wait for a late peer, so an estimate rises only step by step. */
static inline void record_copy(CopyChoice *choice, int single, double seconds, size_t nbytes) {
    float measured = (float)(seconds / (double)nbytes), most = 1.5f * choice->seconds[single];
    choice->seconds[single] = most && most < measured ? most : measured;
}

#endif
