"""The clock of all deadlines. It stands still while the process is suspended.

Nothing tells a process that it was stopped or frozen, so this infers it: a long gap between two
readings in which the process used no processor time. Whoever keeps a deadline must therefore read
the clock at least every LOOK_SECONDS.
"""

from posix.time cimport CLOCK_PROCESS_CPUTIME_ID, clock_gettime, timespec
from wait cimport clock_now

LOOK_SECONDS = 0.2
cdef double SAMPLE_SECONDS = 0.1, GAP_SECONDS = 0.5

# Under the GIL, by any thread.
cdef double sampled_at = clock_now(), used_then = processor_time(), suspended = 0


cdef double processor_time() noexcept:
    cdef timespec used
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used)
    return used.tv_sec + 1e-9 * used.tv_nsec


cdef double running_time(double now) noexcept:
    """`now` is a recent `clock_now()`."""
    global sampled_at, used_then, suspended
    cdef double used
    if now - sampled_at > SAMPLE_SECONDS:
        used = processor_time()
        # A thread that computes while it holds the GIL also keeps the others from reading.
        suspended += max(0, now - sampled_at - max(0, used - used_then) - GAP_SECONDS)
        sampled_at, used_then = now, used
    # A suspension may have come between the caller's reading and this call.
    return max(now, sampled_at) - suspended


def now():
    return running_time(clock_now())
