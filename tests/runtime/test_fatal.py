"""Failures that end a process."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import anycomm
import ranks
from anycomm.plugin import Backend, BackendInfo, register

every_backend = pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)


def leave_in_turn(backend, ways):
    """Each way takes a rank away, and the survivors go on in a group made beforehand."""
    world = anycomm.init(backend, timeout=90)
    groups = [world.split(0 if world.rank >= first else None) for first in range(len(ways))]
    seen = []
    for way, comm in zip(ways, groups, strict=True):
        left_at = comm.all_gather_object(time.time())[0] + 0.3
        if comm.rank == 0:
            time.sleep(max(left_at - time.time(), 0))
            os.kill(os.getpid(), signal.SIGKILL) if way == "kill" else sys.exit(0)
        try:
            comm.all_reduce(np.ones(4))
        except anycomm.PeerLostError as error:
            seen.append((error.ranks, str(error), time.time() - left_at))
    return seen


@pytest.mark.parametrize("backend", ["shm", "torch-gloo", "paddle-gloo"])
def test_a_rank_that_is_killed_or_exits_is_named_within_two_seconds(backend):
    outcomes = ranks.run(leave_in_turn, 3, backend, ["kill", "exit"])
    assert [outcome.status for outcome in outcomes] == [-9, 0, 0], outcomes
    killed, exited = outcomes[2].value
    assert killed[0] == exited[0] == (0,)
    assert "rank 0 died" in killed[1]
    assert "rank 1 closed the communicator or exited" in exited[1]
    assert killed[2] < 2 and exited[2] < 2


def test_under_mpirun_an_early_exit_is_named():
    [(at_fault, text, seconds)] = ranks.run(leave_in_turn, 2, "mpi", ["exit"])[1].value
    assert at_fault == (0,) and "exited" in text and seconds < 2


def test_under_mpirun_a_kill_ends_the_job():
    outcome = ranks.run(leave_in_turn, 2, "mpi", ["kill"], deadline=25)[1]
    assert outcome.status != 0
    assert not outcome.returned or outcome.value[0][0] == (0,)


def raise_while_others_wait(backend, in_with):
    comm = anycomm.init(backend, timeout=60)
    with comm if in_with else contextlib.nullcontext():
        comm.barrier()
        if comm.rank == 1:
            raise ZeroDivisionError("the batch was empty")
        comm.all_gather(np.ones(3))


@every_backend
@pytest.mark.parametrize("in_with", [True, False])
def test_an_exception_reaches_the_others_with_its_traceback(backend, in_with):
    waiting, raising = ranks.run(raise_while_others_wait, 2, backend, in_with, deadline=50)
    assert waiting.status == raising.status == 1, (waiting, raising)
    for phrase in (
        "anycomm.RemoteError: rank 1 raised",
        "in raise_while_others_wait",
        "ZeroDivisionError: the batch was empty",
        "rank 0's last calls:",
        "call 1 barrier() at test_fatal.py",
    ):
        assert phrase in waiting.output


def one_is_late(backend):
    with anycomm.init(backend, timeout=600) as comm:
        pair = comm.split(0)
        if comm.rank == 0:
            time.sleep(40)
            comm.send(np.arange(3), 1)
            return pair.all_reduce(np.ones(1)).tolist()
        work = pair.all_reduce(np.ones(1), async_op=True)
        assert comm.recv(np.zeros(3, int), 0).tolist() == [0, 1, 2]
        return work.wait().tolist()


@pytest.mark.slow
def test_a_rank_may_be_later_than_paddles_own_limit():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda backend: ranks.values(one_is_late, 2, backend), ranks.CPU_BACKENDS
        )
        assert list(results) == [[[2.0], [2.0]]] * 4


class Deaf(Backend):
    def post(self, sends, recvs, stream):
        raise OSError("the card is on fire")

    def supports(self, op, dtype, reduction, nbytes):
        return op == "all_reduce"

    def all_reduce(self, x, out, reduction, stream, block):
        if self.rank == 0:
            threading.Event().wait()


def use_deaf(op):
    register(BackendInfo("deaf", 1, lambda: Deaf))
    comm = anycomm.init("deaf", timeout=30)
    try:
        if op == "stuck":
            comm.all_reduce(np.ones(1), timeout=0.5)
        elif comm.rank == 0:
            comm.send(np.ones(1), 1)
        comm.barrier()
    except anycomm.CommError as error:
        return type(error).__name__, error.ranks, str(error)


def test_a_library_that_cannot_be_interrupted_ends_with_the_diagnosis():
    stuck, other = ranks.run(use_deaf, 2, "stuck", deadline=25)
    assert stuck.status == 1 and not stuck.returned
    assert "CommTimeoutError: rank 0 timed out after 0.5 s in call 1 all_reduce" in stuck.output
    assert "deaf can't be interrupted" in stuck.output
    assert other.value[0] == "CommTimeoutError"


def test_a_backends_own_error_reaches_every_rank():
    own, other = ranks.values(use_deaf, 2, "raises")
    assert own[:2] == ("CommError", (0,)) and other[:2] == ("RemoteError", (0,))
    assert "the card is on fire" in own[2] and "the card is on fire" in other[2]


def mismatch_then_exit(close):
    comm = anycomm.init("shm", check=False)
    comm.all_gather(np.ones(4, "int32" if comm.rank else "float32"))
    if close:
        with pytest.raises(anycomm.MismatchError, match="Results since call 1 are invalid"):
            comm.close()


def test_close_raises_a_mismatch_that_no_call_has():
    assert ranks.values(mismatch_then_exit, 2, True) == [None, None]


def test_a_mismatch_found_at_exit_fails_the_process():
    for outcome in ranks.run(mismatch_then_exit, 2, False):
        assert outcome.status == 1 and "MismatchError at exit: call 1 differs" in outcome.output


def dump_on_signal():
    with anycomm.init("shm") as comm:
        comm.all_reduce(np.ones(5))
        if comm.rank == 0:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(1)
        comm.barrier()


def test_a_signal_to_one_rank_dumps_every_ranks_calls():
    outcomes = ranks.run(dump_on_signal, 2)
    assert all("call 1 all_reduce(float64[5], op=sum) at" in o.output for o in outcomes)
    assert "<- unfinished" in outcomes[1].output and "<- unfinished" not in outcomes[0].output


def raise_with_a_slow_disk(in_with):
    makedirs = os.makedirs
    os.makedirs = lambda *args, **options: (time.sleep(0.3), makedirs(*args, **options))
    raise_while_others_wait("shm", in_with)


@pytest.mark.parametrize("in_with", [True, False])
def test_a_failure_writes_each_ranks_calls_to_the_dump_folder(tmp_path, in_with):
    ranks.run(raise_with_a_slow_disk, 2, in_with, env={"ANYCOMM_DUMP": str(tmp_path)})
    files = sorted(tmp_path.iterdir())
    assert [file.name.split("-")[0] for file in files] == ["rank0", "rank1"]
    assert all("call 1 barrier()" in file.read_text() for file in files)


def raise_from_a_file_with_an_undecodable_name():
    with anycomm.init("shm", timeout=60) as comm:
        exec(compile("comm.barrier()", os.fsdecode(b"caf\xe9.py"), "exec"), {"comm": comm})
        raise KeyError("the program's own error")


def test_a_call_site_that_is_no_utf8_is_dumped(tmp_path):
    env = {"ANYCOMM_DUMP": str(tmp_path)}
    [outcome] = ranks.run(raise_from_a_file_with_an_undecodable_name, 1, env=env)
    assert "UnicodeEncodeError" not in outcome.output
    [file] = tmp_path.iterdir()
    assert "call 1 barrier() at caf?.py:1" in file.read_text()


def fork_and_die():
    comm = anycomm.init("shm", timeout=30)
    if comm.rank == 0:
        if (pid := os.fork()) == 0:
            sys.exit(0)  # runs the exit handlers
        os.waitpid(pid, 0)
    comm.barrier()
    start = time.monotonic()
    if comm.rank == 0:
        if os.fork() == 0:
            time.sleep(3)
        os._exit(3)
    with pytest.raises(anycomm.PeerLostError):
        comm.barrier()
    return time.monotonic() - start


def test_a_forked_child_neither_closes_the_communicator_nor_hides_a_death():
    assert ranks.run(fork_and_die, 2)[1].value < 2


def differ_in_init():
    try:
        anycomm.init("shm", check=ranks.my_rank() == 0)
    except anycomm.MismatchError as error:
        return str(error)


def test_ranks_must_agree_on_check():
    assert all(
        "check=True" in text and "check=False" in text for text in ranks.values(differ_in_init, 2)
    )


def two_inits():
    first, second = anycomm.init("shm"), anycomm.init("shm")
    with pytest.raises(anycomm.MismatchError):
        first.all_gather(np.ones(1 + first.rank))
    with pytest.raises(anycomm.MismatchError):
        second.barrier()
    with anycomm.init("shm") as fresh:
        return fresh.all_gather_object(fresh.rank)


def test_a_fault_breaks_other_inits_but_not_later_ones():
    assert ranks.values(two_inits, 2) == [[0, 1]] * 2
