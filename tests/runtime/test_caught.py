"""Mistakes that the ranks survive. One job for each backend runs them all, with a new init each."""

import functools
import inspect
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import anycomm
import ranks

SIZE = 3
SCENARIOS = {}


def scenario(**options):
    def add(function):
        SCENARIOS[function.__name__] = function, options
        return function

    return add


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@scenario()
def collectives(comm):
    return comm.barrier() if comm.rank == 1 else comm.all_gather(ones(4))


@scenario()
def lengths(comm):
    return comm.gather(ones(2048 if comm.rank == 1 else 1024, dtype="int64"))


@scenario()
def dtypes(comm):
    return comm.all_reduce(ones(4, dtype="int32" if comm.rank == 1 else "float32"))


@scenario()
def shapes(comm):
    return comm.all_gather(ones(3, 2) if comm.rank == 1 else ones(2, 3))


@scenario()
def roots(comm):
    return comm.broadcast(ones(4), root=int(comm.rank == 1))


@scenario()
def reductions(comm):
    return comm.all_reduce(ones(4), "max" if comm.rank == 1 else "sum", async_op=True).wait()


@scenario()
def objects(comm):
    return comm.all_gather(ones(64) * 3e38) if comm.rank == 1 else comm.all_gather_object("x")


def _receive(comm, out, note):
    if comm.rank == 0:
        comm.send(ones(8), 1)
    elif comm.rank == 1:
        try:
            comm.recv(out, 0)
        finally:
            note["untouched"] = not out.any()
    comm.barrier()


@scenario()
def larger_buffer(comm, note):
    _receive(comm, np.zeros(9, "float32"), note)


@scenario()
def smaller_buffer(comm, note):
    _receive(comm, np.zeros(7, "float32"), note)


@scenario()
def other_dtype_buffer(comm, note):
    _receive(comm, np.zeros(8, "int32"), note)


@scenario()
def sleeper(comm):
    comm.barrier()
    if comm.rank == 2:
        time.sleep(2)
    comm.barrier(timeout=1)


@scenario()
def cycle(comm):
    comm.barrier()
    if comm.rank < 2:
        comm.recv(ones(1), 1 - comm.rank, timeout=0.5)
    comm.barrier()


@scenario()
def async_timeout(comm):
    if comm.rank == 0:
        comm.irecv(ones(1), 1).wait(timeout=0.3)
    time.sleep(1)
    comm.barrier()


@scenario()
def unpicklable(comm, note):
    try:
        comm.all_gather_object(threading.Lock() if comm.rank == 1 else "first")
    except TypeError:
        note["caught"] = True
    return comm.all_gather_object("second")


@scenario(check=False)
def unpicklable_unchecked(comm, note):
    return unpicklable(comm, note)


@scenario()
def all_refuse(comm):
    with pytest.raises(ValueError, match="root=7"):
        comm.broadcast(ones(1), root=7)
    return comm.all_gather_object(comm.rank)


@scenario()
def aborts(comm):
    if comm.rank == 1:
        comm.abort("the loss is NaN")
    comm.barrier()


@scenario()
def closes_early(comm):
    if comm.rank == 0:
        comm.send(ones(2), 1)
        return "closed"
    if comm.rank == 1:
        time.sleep(0.2)
        assert comm.recv(np.zeros(2, "float32"), 0).all()
        comm.recv(ones(2), 0)
    comm.recv(ones(2), 1 if comm.rank == 2 else 0)


@scenario(check=False)
def found_later(comm):
    comm.barrier()
    comm.all_gather(ones(4, dtype="int32" if comm.rank == 1 else "float32"))
    for _ in range(10**8):
        comm.barrier()


@scenario()
def spares_bystanders(comm, note):
    with comm.split(int(comm.rank == 2)) as pair:
        comm.barrier()
        if comm.rank == 2:
            comm.abort("rank 2 gives up")
            return None
        with pytest.raises(anycomm.RemoteError):
            comm.barrier()
        return pair.all_gather_object(comm.rank)


@scenario()
def interrupted(comm):
    comm.barrier()
    if comm.rank == 0:
        ranks.signal_the_next_wait(comm, signal.SIGINT)
    comm.recv(ones(1), (comm.rank + 1) % comm.size)


@scenario()
def idles(comm):
    used = []
    for wait in (comm.barrier, lambda: comm.barrier(async_op=True).wait()):
        comm.barrier()
        before = time.process_time()
        if comm.rank == 0:
            time.sleep(0.7)
        wait()
        used.append(time.process_time() - before)
    return max(used)


@scenario()
def holds_the_gil(comm):
    import ctypes

    if comm.rank == 0:
        ctypes.PyDLL(None).usleep(1_500_000)
    return comm.all_gather_object(comm.rank)


@scenario()
def forks(comm):
    comm.barrier()
    if (pid := os.fork()) == 0:
        try:
            comm.barrier()
        except anycomm.CommError as error:
            comm.close()
            os._exit(7 if "parent process" in str(error) else 1)
        os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status, comm.all_gather_object(comm.rank)


def run_all(backend):
    results = {}
    for name, (function, options) in SCENARIOS.items():
        note = results[name] = {"error": None}
        arguments = [note] if "note" in inspect.signature(function).parameters else []
        comm = anycomm.init(backend, timeout=90, **options)
        start = time.monotonic()
        try:
            note["value"] = function(comm, *arguments)
        except (anycomm.CommError, KeyboardInterrupt) as error:
            note.update(error=type(error).__name__, text=str(error))
            note.update(ranks=getattr(error, "ranks", None), seconds=time.monotonic() - start)
            with pytest.raises(anycomm.CommError):
                comm.barrier()
        comm.close()
        print(name, note, file=sys.stderr)
    anycomm.init(backend).close()
    return results


@functools.cache
def results_on(backend):
    return ranks.values(run_all, SIZE, backend, deadline=200)


@pytest.fixture(params=ranks.CPU_BACKENDS)
def seen(request):
    return lambda name: [results[name] for results in results_on(request.param)]


def all_raise(notes, error, at_fault, *phrases):
    for note in notes:
        assert (note["error"], note.get("ranks")) == (error, at_fault), note
        for phrase in phrases:
            assert phrase in note["text"]


@pytest.mark.parametrize(
    ("name", "odd", "usual"),
    [
        ("collectives", "barrier()", "all_gather(float32[4])"),
        ("lengths", "gather(int64[2048], root=0)", "gather(int64[1024], root=0)"),
        ("dtypes", "all_reduce(int32[4], op=sum)", "all_reduce(float32[4], op=sum)"),
        ("shapes", "all_gather(float32[3, 2])", "all_gather(float32[2, 3])"),
        ("roots", "broadcast(float32[4], root=1)", "broadcast(float32[4], root=0)"),
        ("reductions", "all_reduce(float32[4], op=max)", "all_reduce(float32[4], op=sum)"),
        ("objects", "all_gather(float32[64])", "all_gather_object()"),
    ],
)
def test_a_mismatch_shows_each_ranks_call_and_line(seen, name, odd, usual):
    site = f"at test_caught.py:{SCENARIOS[name][0].__code__.co_firstlineno + 2}"
    text = f"call 1 differs: ranks 0, 2 {usual} {site}, rank 1 {odd} {site}"
    all_raise(seen(name), "MismatchError", (1,), text)
    assert all("invalid" not in note["text"] for note in seen(name))


@pytest.mark.parametrize("name", ["larger_buffer", "smaller_buffer", "other_dtype_buffer"])
def test_a_wrong_receive_buffer_is_left_alone(seen, name):
    all_raise(seen(name), "MismatchError", (0, 1), "send(float32[8], dst=1)", "recv(")
    assert seen(name)[1]["untouched"]


def test_a_timeout_names_the_sleeper_and_what_it_last_did(seen):
    all_raise(seen("sleeper"), "CommTimeoutError", (2,), "last made call 1 barrier()")


def test_a_timeout_shows_the_cycle(seen):
    all_raise(seen("cycle"), "CommTimeoutError", (0, 1), "cycle", "rank 0 -> rank 1")


def test_wait_takes_a_timeout(seen):
    all_raise(seen("async_timeout"), "CommTimeoutError", (1,), "recv(float32[1], src=1)")


@pytest.mark.parametrize("name", ["unpicklable", "unpicklable_unchecked"])
def test_a_refused_call_never_pairs_with_a_later_one(seen, name):
    all_raise(seen(name), "RemoteError", (1,), "cannot pickle", "Traceback")
    assert [note.get("caught") for note in seen(name)] == [None, True, None]


def test_a_call_that_all_refuse_leaves_the_communicator_usable(seen):
    assert [note.get("value") for note in seen("all_refuse")] == [[0, 1, 2]] * SIZE


def test_abort_carries_its_reason(seen):
    all_raise(seen("aborts"), "RemoteError", (1,), "the loss is NaN")


def test_what_was_sent_before_close_arrives_and_no_more(seen):
    assert seen("closes_early")[0]["value"] == "closed"
    all_raise(seen("closes_early")[1:], "PeerLostError", (0,), "closed the communicator")


def test_without_the_check_a_later_call_raises(seen, request):
    all_raise(seen("found_later"), "MismatchError", (1,), "call 2 differs", "int32[4]")
    if "paddle" not in request.node.name:  # whose ranks always meet first
        assert all("since call 2 are invalid" in note["text"] for note in seen("found_later"))


def test_a_communicator_without_the_rank_at_fault_goes_on(seen):
    assert [note.get("value") for note in seen("spares_bystanders")] == [[0, 1], [0, 1], None]


def test_ctrl_c_ends_a_wait_and_tells_the_others(seen):
    assert seen("interrupted")[0]["error"] == "KeyboardInterrupt"
    all_raise(seen("interrupted")[1:], "RemoteError", (0,), "KeyboardInterrupt")


def test_a_waiting_rank_does_not_burn_a_core(seen):
    assert all(note["value"] < 0.25 for note in seen("idles"))


def test_a_rank_that_holds_the_gil_is_late_not_dead(seen):
    assert [note.get("value") for note in seen("holds_the_gil")] == [[0, 1, 2]] * SIZE


def test_a_forked_child_cannot_harm_its_parent(seen):
    assert [note.get("value") for note in seen("forks")] == [(7, [0, 1, 2])] * SIZE
