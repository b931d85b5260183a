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
