"""What the system does to a job: it stops the hub or the ranks, sends signals, and sets limits."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks
from anycomm._core import clock

every_backend = pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)


def own_hub():
    for task in Path("/proc/self/task").iterdir():
        for pid in (task / "children").read_text().split():
            if b"hub_server" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return int(pid)


def stopped_hub(comm):
    """Stop it once all ranks have left `init`, which one may do before the hub answers the next."""
    hub = comm.all_gather_object(own_hub())[0]
    os.kill(hub, signal.SIGSTOP)
    return hub


def stop_the_hub(call, folder):
    comm = anycomm.init("shm", timeout=60, check=False if call in ("flood", "trickle") else None)
    hub = stopped_hub(comm)
    with pytest.raises(anycomm.CommError) as caught:
        if call == "split":
            comm.split(0, timeout=1)
        elif call == "close":
            comm.close(timeout=1)
        while True:
            comm.all_reduce(np.ones(1), timeout=1)
            time.sleep(0.1 * (call == "trickle"))
    (folder / str(comm.rank)).touch()
    if len(list(folder.iterdir())) == 2:
        os.kill(hub, signal.SIGCONT)
    return type(caught.value), caught.value.ranks, str(caught.value)


@pytest.mark.parametrize("call", ["flood", "trickle", "split", "close"])
def test_a_stopped_hub_is_named_at_the_calls_deadline(call, tmp_path):
    for kind, blamed, text in ranks.values(stop_the_hub, 2, call, tmp_path):
        assert (kind, blamed) == (anycomm.CommTimeoutError, ()), text
        assert "timed out after 1 s" in text and "The hub is stopped" in text


def pause_the_hub():
    with anycomm.init("shm", timeout=60, check=False) as comm:
        hub = stopped_hub(comm)
        checker, x, calls = comm._lifecycle.group.executor.checker, np.ones(1), 300_000

        def resume():  # on every rank, since the first to be held up stops the others short
            while not checker.backlogged:
                time.sleep(0.01)
            os.kill(hub, signal.SIGCONT)

        threading.Thread(target=resume, daemon=True).start()
        for _ in range(calls):
            comm.all_reduce(x, "max")
    return checker.verified[-1] == comm._lifecycle.group.collectives > calls


def test_a_hub_that_resumes_gets_every_call_that_it_missed():
    assert ranks.values(pause_the_hub, 2) == [True, True]


def run_ahead():
    with anycomm.init("shm", timeout=60, check=False) as comm:
        if comm.rank == 0:
            for _ in range(55):
                comm.send(np.ones(1), 1, timeout=1)
                time.sleep(0.1)
        else:
            time.sleep(6)
            return sum(comm.recv(np.zeros(1), 0)[0] for _ in range(55))


def test_a_hub_with_nothing_to_verify_is_not_taken_for_a_stopped_one():
    assert ranks.values(run_ahead, 2) == [None, 55]


def kill_the_hub():
    comm = anycomm.init("shm", timeout=60)
    comm.barrier()
    with pytest.raises(anycomm.PeerLostError) as caught:
        if comm.rank == 0:
            os.kill(own_hub(), signal.SIGKILL)
        comm.recv(np.ones(1), 1 - comm.rank)
    return caught.value.ranks, str(caught.value)


def test_a_killed_hub_is_named_and_no_rank_is_blamed():
    for blamed, text in ranks.values(kill_the_hub, 2):
        assert blamed == () and "The hub has ended" in text and "can't be reached" not in text


def suspend(pids, seconds):
    """From another process, which gives this one a moment to start waiting."""
    pids = " ".join(map(str, pids))
    script = f"sleep 0.2; kill -STOP {pids}; sleep {seconds}; kill -CONT {pids}"
    return subprocess.Popen(["sh", "-c", script])


def be_suspended(backend):
    with anycomm.init(backend, timeout=60) as comm:
        pids = comm.all_gather_object(os.getpid())
        comm.exchange([(np.ones(1), 1 - comm.rank)], [(np.ones(1), 1 - comm.rank)])
        if comm.rank == 1:
            suspend(pids, 5).wait()
            time.sleep(0.3)
            comm.all_reduce(np.ones(1))
            return comm.send(np.ones(1), 0)
        began = time.monotonic()
        work = comm.irecv(np.zeros(1), 1, timeout=4)
        comm.all_reduce(np.ones(1), timeout=4)
        work.wait()
        return time.monotonic() - began > 4


@every_backend
def test_suspended_time_does_not_count(backend):
    assert ranks.values(be_suspended, 2, backend) == [True, None]


def be_suspended_in_init(folder):
    rank = ranks.my_rank()
    (folder / f"{rank}.new").write_text(str(os.getpid()))
    (folder / f"{rank}.new").rename(folder / f"{rank}.pid")
    init = anycomm.init
    while len(files := list(folder.glob("*.pid"))) < 3:
        time.sleep(0.01)
    if rank == 2:
        suspend([file.read_text() for file in files], 7).wait()
    with init("shm", timeout=6) as comm:
        return comm.size


def test_suspended_time_does_not_count_in_init(tmp_path):
    assert ranks.values(be_suspended_in_init, 3, tmp_path) == [3] * 3


def time_out_after_a_suspension():
    comm = anycomm.init("shm", timeout=60)
    pids = comm.all_gather_object(os.getpid())
    if comm.rank == 1:
        suspend(pids, 1).wait()
        while not comm._lifecycle.group.fault:
            time.sleep(0.01)
        return
    with pytest.raises(anycomm.CommTimeoutError, match="waiting for rank 1"):
        comm.barrier(timeout=1.5)


def test_a_deadline_still_passes_after_a_suspension():
    ranks.values(time_out_after_a_suspension, 2, deadline=60)


def hold_the_gil():
    before, used = clock.now(), time.process_time()
    sys.setswitchinterval(100)
    while time.process_time() - used < 1.2:
        pass
    return clock.now() - before


def test_time_spent_computing_counts():
    assert ranks.values(hold_the_gil, 1)[0] >= 1.19


def be_profiled(backend):
    ticks = []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(None))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        with anycomm.init(backend, timeout=60) as world:
            for _ in range(4):
                comm, peer = world.split(0), 1 - world.rank
                time.sleep(0.02 * world.rank)
                x = comm.all_reduce(np.ones(1 << 20))
                got = comm.exchange([(x, peer)], [(np.zeros(1 << 20), peer)])[0]
                assert comm.all_gather_object(got.sum()) == [2 << 20] * 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return len(ticks) > 20, signal.pthread_sigmask(signal.SIG_BLOCK, ())


@every_backend
def test_a_profilers_timer_is_harmless(backend):
    assert ranks.values(be_profiled, 2, backend) == [(True, set())] * 2


def run_out_of_descriptors(backend):
    comm, children = anycomm.init(backend, timeout=60), []
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, hard))
    with pytest.raises(anycomm.CommError) as caught:
        while True:
            children.append(comm.split(0))
            children[-1].all_reduce(np.ones(1))
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return caught.value.ranks, str(caught.value)


@every_backend
def test_running_out_of_descriptors_is_named_with_its_rank(backend):
    for blamed, text in ranks.values(run_out_of_descriptors, 2, backend):
        assert blamed == (1,) and "too many open files" in text and "ulimit -n" in text, text
        assert "rank 1 in split()" in text or "all_reduce" in text


def run_out_of_threads():
    comm = anycomm.init("torch-gloo", timeout=60)
    if comm.rank == 1:
        threading.stack_size(1 << 46)
    with pytest.raises(anycomm.CommError) as caught:
        comm.all_reduce(np.ones(1), async_op=True).wait()
    return caught.value.ranks, str(caught.value)


def test_running_out_of_threads_is_named_with_its_rank():
    for blamed, text in ranks.values(run_out_of_threads, 2):
        assert blamed == (1,) and "can't start new thread" in text, text


def lose_the_monitor():
    comm = anycomm.init("shm", timeout=60)
    comm.barrier()
    with pytest.raises(anycomm.CommError) as caught:
        if comm.rank == 1:
            comm._lifecycle.group.watch = lambda: bytearray(1 << 60)
        comm.recv(np.ones(1), 1 - comm.rank)
    return caught.value.ranks, "MemoryError" in str(caught.value)


def test_a_monitor_thread_that_fails_breaks_the_communicator():
    assert ranks.values(lose_the_monitor, 2) == [((1,), True)] * 2
