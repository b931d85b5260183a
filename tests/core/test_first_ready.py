"""How `probe`, `wait_any` and `await` sleep, end and fail. Conformance has what they give."""

import asyncio
import os
import signal
import threading
import time

import pytest

import anycomm
import launched
import ranks
from anycomm import wait_any
from hosts import cluster
from shared_job import SHM_THEN_SLOW, Cases, assert_passed

case = Cases()


async def awaited(work, seconds=None):
    return await asyncio.wait_for(work, seconds)


def first_of(works, **options):
    return works[wait_any(works, **options)].wait()


# Each waits for a scalar from the last rank.
WAITS = {
    "probe": lambda comm: comm.recv(0, comm.probe()),
    "wait_any": lambda comm: first_of([comm.irecv(0, comm.size - 1)]),
    "await": lambda comm: asyncio.run(awaited(comm.irecv(0, comm.size - 1))),
}


@case
def they_sleep(comm):
    for name, wait in WAITS.items():
        comm.barrier()
        if comm.rank == 2:
            time.sleep(0.4)
            comm.send(7, 0)
        elif comm.rank == 0:
            used, start = time.process_time(), time.monotonic()
            assert wait(comm) == 7
            assert time.process_time() - used < (time.monotonic() - start) / 2, name


@case
def a_deadline_runs_only_while_its_work_is_watched(comm):
    if comm.rank == 0:
        idle = comm.irecv(0, 2)
        comm._lifecycle.group.timeout, timeout = 0.5, comm._lifecycle.group.timeout
        with pytest.raises(TimeoutError):
            asyncio.run(awaited(idle, 0.01))
        assert wait_any([idle, comm.barrier(async_op=True)], timeout=30) == 1
        time.sleep(0.7)
        comm._lifecycle.group.timeout = timeout
        comm.barrier()
        assert idle.wait() == 7
        return
    comm.barrier()
    comm.barrier()
    if comm.rank == 2:
        comm.send(7, 0)


@case
def an_interruption_breaks_nothing(comm):
    if comm.rank == 0:
        work = comm.irecv(0, 1)
        for wait in (comm.probe, lambda: wait_any([work])):
            ranks.signal_the_next_wait(comm, signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                wait()
    comm.barrier()
    if comm.rank == 1:
        comm.send(7, 0)
    elif comm.rank == 0:
        assert work.wait() == 7


@case
def many_tasks_await_at_once_and_are_cancelled(comm):
    async def serve():
        works = [comm.irecv(0, 1 + at % 2) for at in range(200)]
        tasks = [asyncio.ensure_future(work) for work in works * 2]
        await asyncio.sleep(0)
        for task in tasks[::3]:
            task.cancel()
        await comm.barrier(async_op=True)
        await asyncio.wait(tasks)
        return await asyncio.gather(*works)

    if comm.rank == 0:
        assert asyncio.run(serve()) == list(range(200))
    else:
        comm.barrier()
        for at in range(comm.rank - 1, 200, 2):
            comm.send(at, 0)


@case
def a_task_whose_works_are_ready_lets_others_run(comm):
    work, turns = comm.barrier(async_op=True), []
    work.wait()

    async def take_turns(name):
        for _ in range(2):
            await work
            turns.append(name)

    async def both():
        await asyncio.gather(take_turns("a"), take_turns("b"))

    asyncio.run(both())
    assert turns == list("abab")


@case
def a_rank_sees_its_own_message(comm):
    work = comm.isend(3, comm.rank)
    assert comm.probe() == comm.rank and comm.recv(0, comm.rank) == 3
    work.wait()
    assert comm.probe([comm.rank], block=False) is None and comm.probe([], block=False) is None


@case
def bad_arguments_are_refused(comm):
    work = comm.barrier(async_op=True)
    for call, error, words in [
        (lambda: comm.probe(1), TypeError, "sources is a list of ranks"),
        (lambda: comm.probe([3]), ValueError, "not a rank of this communicator"),
        (lambda: comm.probe([]), ValueError, "could never return"),
        (lambda: comm.probe([comm.rank]), ValueError, "could never return"),
        (lambda: comm.probe(timeout=0), ValueError, "timeout must be positive"),
        (lambda: wait_any([]), ValueError, "could never return"),
        (lambda: wait_any(work), TypeError, "works is a list of Works"),
        (lambda: wait_any([work, None]), TypeError, r"works\[1\] is NoneType, not a Work"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert wait_any(iter([work])) == 0


@case
def a_probe_outlasts_the_sources_that_close(comm):
    if comm.rank == 2:
        time.sleep(0.3)
        comm.send(7, 0)
    elif comm.rank == 0:
        assert comm.recv(0, comm.probe()) == 7


@case
def close_does_not_wait_for_a_daemons_probe(comm):
    errors = []

    def serve():
        try:
            comm.probe()
        except anycomm.CommError as error:
            errors.append(error)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    while not comm._lifecycle.group.waiting():
        time.sleep(0.01)
    comm.barrier()
    comm.close()
    thread.join(30)
    assert "closed" in str(errors[0])


def run_cases(backend):
    return case.run(backend)


@pytest.fixture(scope="module", params=SHM_THEN_SLOW)
def failures(request):
    return ranks.values(run_cases, 3, request.param, deadline=300)


@pytest.mark.parametrize("name", case)
def test_first_ready(failures, name):
    assert_passed(name, failures)


def error_of(call):
    with pytest.raises(anycomm.CommError) as caught:
        call()
    return type(caught.value).__name__, caught.value.ranks, str(caught.value)


def failing():
    found = {}

    def on_rank_0(name, call):
        with anycomm.init("shm") as comm:
            if comm.rank == 0:
                found[name] = error_of(lambda: call(comm))
            while comm._lifecycle.group.fault is None:
                time.sleep(0.01)

    on_rank_0("probe", lambda comm: comm.probe(timeout=0.1))
    on_rank_0("wait_any", lambda c: wait_any([c.irecv(0, 1), c.irecv(0, 2)], timeout=0.1))
    on_rank_0("own", lambda c: wait_any([c.irecv(0, 1), c.irecv(0, 2, timeout=0.1)], timeout=60))
    with anycomm.init("shm") as comm:
        if comm.rank == 0:
            found["closed"] = error_of(comm.probe)
    with anycomm.init("shm") as comm:
        well, failed = comm.split(comm.rank == 2), comm.split(comm.rank == 1)
        if comm.rank == 2:
            failed.recv(0, 0)
            failed.abort("a reason")
        elif comm.rank == 0:
            works = [well.irecv(0, 1), failed.irecv(0, 1)]
            well.barrier()
            failed.isend(0, 1)  # now that nobody is starting a call
            found["other"] = error_of(lambda: wait_any(works))
            well.barrier()
            assert works[0].wait() == 7
        else:
            well.barrier()
            well.barrier()
            well.send(7, 0)
        well.close()
    return found


def test_failures_name_the_ranks_and_the_call():
    found = ranks.run(failing, 3)[0].value
    assert {name: error[:2] for name, error in found.items()} == {
        "probe": ("CommTimeoutError", (1, 2)),
        "wait_any": ("CommTimeoutError", (1, 2)),
        "own": ("CommTimeoutError", (2,)),
        "closed": ("PeerLostError", (1,)),
        "other": ("RemoteError", (1,)),
    }
    assert "in probe() at test_first_ready.py:" in found["probe"][2]


def killed(name):
    with anycomm.init("shm") as comm:
        comm.barrier()
        if comm.rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        return error_of(lambda: WAITS[name](comm))[:2]


@pytest.mark.parametrize("name", WAITS)
def test_a_death_ends_the_wait(name):
    assert ranks.run(killed, 2, name)[0].value == ("PeerLostError", (1,))


@pytest.mark.parametrize("backend", ["mpi", pytest.param("torch-gloo", marks=pytest.mark.slow)])
def test_across_hosts(backend):
    cases = ["-k", "first.*", "-k", "container.calls.*", "-k", "unchecked.probe"]
    check = ["-m", "anycomm", "check", "--backend", backend, "--array", "numpy", *cases]
    with cluster() as hosts:
        lines = [[*line, *check] for line in hosts.job(backend, [0, 1, 1])]
        with launched.commands(lines, {}) as job:
            assert not any(job.wait(300)), job.output()
            assert "14 passed, 0 failed, 0 skipped" in job.output()
