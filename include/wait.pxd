cdef extern from "wait.h" nogil:
    ctypedef struct WaitWord:
        pass
    ctypedef int (*Poll)(void *) noexcept nogil
    enum: POLL_IDLE, POLL_DONE, POLL_MOVED
    const double YIELD_SECONDS
    double clock_now()
    void cpu_relax()
    bint may_spin()
    void yield_core(double now)
    void wake_sleepers(WaitWord *word)
    int spin_on(Poll poll, void *subject)
    bint wait_on(WaitWord *word, Poll poll, void *subject, double seconds, double idle)
    int poll_eagerly(Poll poll, void *subject, double end, double idle)
    int poll_while_moving(Poll poll, void *subject)
    unsigned add_sleeper(WaitWord *word)
    bint sleep_until(WaitWord *word, unsigned wakes, double end)
    void remove_sleeper(WaitWord *word)
