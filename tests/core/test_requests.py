"""Requests own their state: their order, their deadlines, their threads and their backend."""

import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _arrays
from anycomm.plugin import Backend, BackendInfo, register
from launched import attempt

every_backend = pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)


def over_shm(name, **members):
    """Register a backend in Python that posts through shm, but for these members."""
    from anycomm_shm._backend import ShmBackend

    def start(self, *arguments):
        Backend.__init__(self, *arguments)
        self.shm = ShmBackend(*arguments)

    members = {"__init__": start, "post": lambda self, *batch: self.shm.post(*batch), **members}
    register(BackendInfo(name, 1, lambda: type(name, (Backend,), members)))
    return name


# Order


def chain(comm, x, read):
    """The second call must see the first one's result, though rank 0 makes both before rank 1."""
    if comm.rank == 1:
        time.sleep(0.05)
    work = comm.all_reduce(x, async_op=True)
    seen = read(x)
    work.wait()
    return {complex(value) for part in seen for value in _arrays.to_numpy(part).ravel()}


def chain_every_layout(backend):
    import torch

    with anycomm.init(backend) as comm:
        readers = [comm.all_gather, comm.all_gather_v, comm.all_gather_object]
        readers.append(lambda x: comm.all_gather(x, async_op=True).wait())
        layouts = [
            np.ones,
            lambda count: np.ones(2 * count)[::2],
            lambda count: torch.ones(count, dtype=torch.complex64).conj(),
        ]
        return [
            chain(comm, layout(count), read)
            for layout, count, read in itertools.product(layouts, (4, 20_000), readers)
        ]


@pytest.mark.parametrize("backend", ["shm", "torch-gloo"])
def test_a_collective_sees_what_the_one_before_it_wrote_in_any_layout(backend):
    assert ranks.values(chain_every_layout, 2, backend) == [[{2}] * 24] * 2


def count_polls(counts):
    polls = itertools.count()

    class Slow:
        """Done at its third poll, so that the count doesn't depend on timing."""

        def __init__(self):
            self.left = 3

        def done(self):
            next(polls)
            self.left -= 1
            return not self.left

    name = over_shm("slow", post=lambda self, *batch: Slow())
    each = []
    with anycomm.init(name, check=False) as comm:
        for count in counts:
            before, x = next(polls), np.ones(1)
            start = comm.irecv if comm.rank else comm.isend
            works = [start(x, 1 - comm.rank) for _ in range(count)]
            works += [comm.barrier(async_op=True) for _ in range(count)]
            for work in reversed(works):
                work.wait()
            each.append((next(polls) - before - 1) / len(works))
    return each


def test_no_handle_is_polled_after_it_is_done_however_many_are_in_flight():
    assert ranks.values(count_polls, 2, (5, 8000)) == [[3, 3]] * 2


# Threads


def send_and_receive_at_once(backend):
    with anycomm.init(backend, timeout=90) as comm, ThreadPoolExecutor(3) as pool:
        peer, counts = 1 - comm.rank, [3, 200_000, 5000] * 10

        def send():
            time.sleep(0.1)  # both ranks' receivers are waiting by now
            for step, count in enumerate(counts):
                comm.send(np.full(count, step), peer)
                comm.send_object([step] * count if step < 3 else step, peer)

        def receive():
            return [
                (
                    set(comm.recv(np.zeros(count, int), peer).tolist()),
                    np.max(comm.recv_object(peer)),
                )
                for count in counts
            ]

        def reduce():
            return [comm.all_reduce(np.full(count, 1))[-1] for count in counts]

        futures = [pool.submit(job) for job in (receive, send, reduce)]
        received, _, reduced = (future.result() for future in futures)
        return received == [({step}, step) for step in range(30)] and reduced == [2] * 30


@every_backend
def test_threads_may_send_receive_and_reduce_at_once(backend):
    assert ranks.values(send_and_receive_at_once, 2, backend) == [True, True]


def race_for_a_collective():
    with anycomm.init("shm", timeout=30) as comm, anycomm.init("shm") as other:
        if comm.rank == 1:
            other.barrier()
            comm.barrier()
            with pytest.raises(anycomm.RemoteError, match="another thread is in"):
                comm.barrier()
            return
        waiter = threading.Thread(target=comm.barrier)
        waiter.start()
        while not comm._lifecycle.group.waiting():
            time.sleep(0.01)
        for call in (comm.close, comm.barrier):
            with pytest.raises(RuntimeError, match=r"another thread is in call \d barrier"):
                call()
        other.barrier()
        waiter.join()
        with pytest.raises(anycomm.RemoteError):
            comm.barrier()


def test_two_threads_collectives_are_refused_and_never_paired():
    ranks.values(race_for_a_collective, 2)


# Deadlines


def loop_past_the_timeout():
    """Each call is stuck in the library for a while, as the monitor sees it, but none for long."""

    def barrier(self, stream, block):
        time.sleep(0.003)

    name = over_shm("sluggish", barrier=barrier, supports=lambda *query: True)
    comm = anycomm.init(name, check=False, timeout=60)
    sys.setswitchinterval(1e-6)
    running = [True]

    def spin():
        while running:
            pass

    threading.Thread(target=spin).start()
    try:
        for _ in range(600):
            comm.barrier(timeout=1.5)
    finally:
        running.clear()
    comm.close()
    return True


def test_a_calls_time_is_its_own_beside_a_busy_thread():
    assert ranks.values(loop_past_the_timeout, 2) == [True, True]


# Aborting


def abort_at_each_stage():
    """A peer aborts while this rank prepares a call, and while it is inside the backend."""
    events = []

    def await_fault():
        while comm._lifecycle.group.fault is None:
            time.sleep(0.01)
        time.sleep(0.3)  # time enough to free what the call uses

    def post(self, *batch):
        if self.rank == 0:
            events.append("entered")
            handle = self.shm.post(*batch)
            await_fault()
            events.append("left")
            return handle
        return self.shm.post(*batch)

    name = over_shm("watched", post=post, abort=lambda self: events.append("aborted"))

    class Tensor:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            comm.send(np.ones(1), 1)  # which has rank 1 abort
            await_fault()
            return np.ones(100_000).__dlpack__(**options)

    for backend, call in [
        ("shm", lambda comm: comm.send(Tensor(), 1)),
        ("shm", lambda comm: comm.recv(Tensor(), 1)),
        ("shm", lambda comm: comm.isend(Tensor(), 1).wait()),
        ("shm", lambda comm: comm.all_reduce(Tensor())),
        (name, lambda comm: (comm.send(np.ones(1), 1), comm.barrier())),
    ]:
        comm = anycomm.init(backend, timeout=90)
        if comm.rank == 1:
            comm.recv(np.ones(1), 0)
            comm.abort("enough")
        else:
            with pytest.raises(anycomm.RemoteError, match="enough"):
                call(comm)
        comm.close()
    return events


def test_a_backend_is_aborted_only_once_its_caller_has_left():
    assert ranks.values(abort_at_each_stage, 2)[0] == ["entered", "left", "aborted", "aborted"]


def fail_while_the_progress_thread_polls(told):
    """Gives what `close` raises. With `told`, one of the program's calls has raised already."""
    polling, broken = threading.Event(), threading.Event()

    class Stuck:
        def done(self):
            if threading.get_ident() == threading.main_thread().ident:
                return False
            polling.set()
            broken.wait()
            raise OSError("cut off")

    def post(self, sends, recvs, stream):
        return Stuck() if any(data.nbytes == 99 for data, _ in recvs) else None

    comm = anycomm.init(over_shm(f"stuck-{told}", post=post), timeout=90, check=False)
    group = comm._lifecycle.group
    if comm.rank == 1:
        with group.news:
            group.news.wait_for(lambda: group.fault)
        return attempt(comm.close)
    comm.irecv(np.ones(99, "uint8"), 1)
    polling.wait()
    group.abort("enough")  # as a peer's fault arrives, with no word to the program
    if told:
        assert "enough" in attempt(comm.barrier)[2]
    broken.set()
    while group.users:
        time.sleep(0.01)
    time.sleep(0.1)  # for the progress thread to finish its turn
    return attempt(comm.close)


@pytest.mark.parametrize("told", [True, False])
def test_close_raises_a_fault_only_if_no_call_has(told):
    error, _ = ranks.values(fail_while_the_progress_thread_polls, 2, told)
    assert error is None if told else "enough" in error[2]


# Signals


class Preempted(TimeoutError):
    pass


def plain_handler(signum, frame):
    raise Preempted


def tidy_handler(signum, frame):
    del signum, frame
    raise Preempted


def one_shot_handler(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


def interrupt_each_wait(backend):
    waits = {
        "collective": lambda comm: comm.all_reduce(np.ones(4)),
        "work": lambda comm: comm.irecv(np.ones(4), 1).wait(),
        "large send": lambda comm: comm.send(np.ones(1 << 20), 1),
        "object": lambda comm: comm.recv_object(1),
        "split": lambda comm: comm.split(0),
        "close": lambda comm: comm.close(),
    }
    handlers = itertools.cycle([plain_handler, tidy_handler, one_shot_handler])
    for check, wait in zip(itertools.cycle([None, False]), [*waits.values(), waits["collective"]]):
        comm = anycomm.init(backend, timeout=90, check=check)
        if comm.rank == 0:
            signal.signal(signal.SIGUSR1, next(handlers))
            ranks.signal_the_next_wait(comm, signal.SIGUSR1)
            with pytest.raises(Preempted):
                wait(comm)
        else:
            while comm._lifecycle.group.fault is None:
                time.sleep(0.01)
            with pytest.raises(
                anycomm.RemoteError, match=r"(?s)rank 0.* was interrupted.*Preempted"
            ):
                comm.barrier()
        comm.close()
    anycomm.init(backend).close()


@every_backend
def test_a_signal_handlers_exception_keeps_its_type(backend):
    ranks.values(interrupt_each_wait, 2, backend)
