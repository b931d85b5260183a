"""The thread that advances requests while the program does something else."""

from wait cimport (
    POLL_DONE, POLL_IDLE, YIELD_SECONDS, WaitWord, add_sleeper, clock_now, remove_sleeper,
    sleep_until, wait_on, wake_sleepers, yield_core,
)

from _thread import start_new_thread

cdef enum:
    NAP_MICROSECONDS = 1000
    LINGER_NAPS = 100  # waking the thread costs more than a small message, so it stays up a while

ctypedef void (*Nudge)() noexcept nogil

cdef double CHECK_SECONDS = 0.05

# The executors that may have requests which no thread is waiting for. Under the GIL, by any thread.
cdef list executors = []
cdef dict callbacks = {}  # each with its condition
cdef list polls = []
cdef int open_wires = 0
cdef bint started = False
# Written under the GIL. The progress thread reads it without, to know when to take the GIL.
cdef volatile int watched = 0
cdef volatile bint has_new_callback = False
cdef Nudge nudge = NULL
cdef WaitWord wait_word, nap_word


cdef class Advanceable:
    """What this module needs of an executor."""

    cdef int advance_unattended(self, bint check) except -1:
        """Advance its queues, and with `check` look at their deadlines; true if anything moved."""
        return 0


cdef int watch(Advanceable executor) except -1:
    if executor.watched:
        return 0
    executors.append(executor)
    executor.watched = True
    count_watched()
    return wake()


cdef inline void count_watched() noexcept:
    global watched
    watched = len(executors) + len(callbacks) + len(polls)


def call_when(condition, callback):
    """Have this thread call back, once. Until then it polls as eagerly as a waiting thread."""
    global has_new_callback
    callbacks[callback], has_new_callback = condition, True
    count_watched()
    wake_sleepers(&nap_word)
    wake()


def cancel_call(callback):
    callbacks.pop(callback, None)
    count_watched()


def keep_polling(poll):
    """Until `stop_polling`, call it in any thread's waits, and from this thread at its own pace.

    It must not wait or raise, and two threads may call it at once.
    """
    if poll not in polls:
        polls.append(poll)
        count_watched()
        wake()


def stop_polling(poll):
    if poll in polls:
        polls.remove(poll)
        count_watched()


cdef int run_polls() except -1:
    for poll in polls.copy():
        poll()
    return 0


cdef int call_back() except -1:
    for callback, condition in list(callbacks.items()):
        if condition():
            cancel_call(callback)
            callback()
    return 0


cdef int wake() except -1:
    global started
    wake_sleepers(&wait_word)
    if not started:
        try:
            start_new_thread(run, ())  # `threading` runs Python, which Ctrl-C could cut short
            started = True
        except RuntimeError:  # the interpreter is exiting, and `close` will advance the work
            pass
    return 0


cdef bint others_active(Advanceable executor) noexcept:
    cdef Advanceable other
    for other in executors:
        if other is not executor and other.active and not other.waiters:
            return True
    return len(polls) > 0


cdef int advance_others(Advanceable executor) except -1:
    """A thread that waits on one communicator also advances those that no thread waits on."""
    cdef Advanceable other
    cdef int moved = 0
    if others_active(executor):
        for other in executors.copy():
            if other is not executor and not other.waiters:
                moved |= other.advance_unattended(False)
        run_polls()
    return moved


cdef int keep_moving(Wire *wire, bint is_open) except -1:
    """While a wire is open its library is nudged: by a thread that waits, or else by this one.

    Or a rank that has gone on to something else could stall a peer, and then wait for it.
    """
    global open_wires, nudge
    open_wires += 1 if is_open else -1
    nudge = wire.nudge if open_wires else NULL  # a process has only one such library
    return wake() if is_open else 0


cdef bint nudge_libraries(bint due) except -1:
    """Whether there is a library to nudge; if `due`, nudge it."""
    cdef Nudge function = nudge
    if function != NULL and due:
        with nogil:
            function()
    return function != NULL


def forget():
    """In a forked child, which has neither the thread nor any right to the requests."""
    global started, watched, open_wires, nudge
    executors.clear()
    callbacks.clear()
    polls.clear()
    started, watched, open_wires, nudge = False, 0, 0, NULL


cdef int has_news(void *known_nudge) noexcept nogil:
    return POLL_DONE if watched or <void *>nudge != known_nudge else POLL_IDLE


cdef void doze(int microseconds) noexcept nogil:
    """A sleep that only a new callback cuts short."""
    cdef unsigned wakes = add_sleeper(&nap_word)
    if not has_new_callback:
        sleep_until(&nap_word, wakes, clock_now() + 1e-6 * microseconds)
    remove_sleeper(&nap_word)


cdef void nap(int microseconds) noexcept nogil:
    """Sleep for that long, and then until there is work."""
    cdef int naps = 0
    cdef Nudge function
    doze(microseconds)
    while not watched and naps < LINGER_NAPS:
        doze(NAP_MICROSECONDS)
        naps += 1
    while not watched:
        function = nudge
        if function != NULL:
            function()
        wait_on(&wait_word, has_news, <void *>function, CHECK_SECONDS if function else 3600, 1)


cdef bint advance_all(bint check) except -1:
    cdef Advanceable executor
    cdef bint moved = False
    for executor in executors.copy():
        if not executor.active:
            executors.remove(executor)
            executor.watched = False
            count_watched()
        elif executor.active > 1 or not executor.waiters:  # a waiter sees to its own queue
            try:
                moved |= executor.advance_unattended(check)
            except BaseException:
                pass  # the communicator is broken now, and its next call raises
    return moved


def run():
    global has_new_callback
    cdef double now, moved_at = 0, checked_at = 0
    cdef bint check, busy = False
    cdef int pause = NAP_MICROSECONDS
    while True:
        with nogil:
            if busy:
                yield_core(clock_now())
            else:
                nap(pause)
        now = clock_now()
        check = now - checked_at > CHECK_SECONDS
        checked_at = now if check else checked_at
        nudge_libraries(check)
        if advance_all(check) or not watched or has_new_callback:
            moved_at, has_new_callback = now, False
        if polls:
            run_polls()
        if callbacks:
            call_back()
        # A poll that took long was moving data, so the next follows at once.
        busy = watched and clock_now() - now > 1e-4 and now - moved_at < 0.5
        pause = NAP_MICROSECONDS if now - moved_at < 0.1 else 4 * NAP_MICROSECONDS
        if callbacks:
            busy |= now - moved_at < YIELD_SECONDS
            pause = <int>min(1e6 * (now - moved_at) / 16, 2 * NAP_MICROSECONDS)
