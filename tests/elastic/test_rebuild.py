"""`rebuild`, after each way in which a rank can be lost or a communicator broken."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import anycomm
import apart
import ranks
from anycomm._runtime import rebuild, startup
from launched import attempt, free_port

SLOW_GLOO = [pytest.param(name, marks=pytest.mark.slow) for name in ("torch-gloo", "paddle-gloo")]
BACKENDS = ["shm", *SLOW_GLOO]


def who(comm):
    """Shows that it works, and who is in it."""
    return comm.previous_ranks, comm.all_gather_object(int(os.environ.get("RANK", -1)))


def survivors(function, n, *args, dead=(), **options):
    with tempfile.TemporaryDirectory() as folder:
        outcomes = ranks.run(function, n, *args, env={"ANYCOMM_TEST_FOLDER": folder}, **options)
    assert [each.status for each in outcomes] == [-9 * (rank in dead) for rank in range(n)]
    return [each.value for rank, each in enumerate(outcomes) if rank not in dead]


def killed_in_turn(backend, victims):
    comm, seen = anycomm.init(backend, timeout=60), []
    for victim in victims:
        assert comm.rebuild() is comm
        comm.barrier()
        if ranks.my_rank() == victim:
            time.sleep(0.1)
            apart.die()
        error = attempt(comm.all_reduce, np.ones(1 << 16))
        old, comm = comm, comm.rebuild()
        assert "closed" in attempt(old.barrier)[2] and "closed" in attempt(old.rebuild)[2]
        old.close()
        seen.append((*error[:2], *who(comm), comm.local_rank == ranks.my_rank()))
    return seen


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_survivors_go_on_in_their_order_until_one_is_left(backend):
    (seen,) = survivors(killed_in_turn, 4, backend, (2, 0, 1), dead=(0, 1, 2))
    assert seen == [
        ("PeerLostError", [2], (0, 1, 3), [0, 1, 3], True),
        ("PeerLostError", [0], (1, 2), [1, 3], True),
        ("PeerLostError", [0], (1,), [3], True),
    ]


def broken_in_every_way(backend, check):
    comm, kinds = anycomm.init(backend, timeout=60, check=check), []
    odd = comm.rank == 1

    def aborted():
        return comm.abort("no cheese") if odd else comm.barrier()

    def mismatched():
        comm.all_reduce(np.ones(2, "int32" if odd else "float32"))
        comm.recv(np.ones(1), (comm.rank + 1) % 3)  # where a background check shows it

    def timed_out():
        comm.recv(np.ones(1), (comm.rank + 1) % 3, timeout=0.2)

    def skipped_a_call():
        return None if odd else comm.barrier()

    for way in (aborted, mismatched, timed_out, *[skipped_a_call] * (check is None)):
        kinds.append((attempt(way) or [None])[0])
        old, comm = comm, comm.rebuild()
        assert comm is not old and who(comm) == ((0, 1, 2), [0, 1, 2])
        assert comm.rebuild() is comm
    return kinds


@pytest.mark.parametrize(
    ("backend", "check"),
    [
        ("shm", None),
        ("shm", False),
        *(pytest.param(*each.values, None, marks=each.marks) for each in SLOW_GLOO),
    ],
)
def test_all_go_on_after_an_abort_a_mismatch_or_a_timeout(backend, check):
    first, second, _ = ranks.run(broken_in_every_way, 3, backend, check)
    kinds = ["RemoteError", "MismatchError", "CommTimeoutError", "MismatchError"]
    assert first.value == kinds[: 3 + (check is None)]
    assert second.value[0] is None
    if check is None:  # no error has told it, so it is not left in silence
        assert "rank 1 is rebuilding after this: call" in second.output


def leaving(how):
    comm = anycomm.init(timeout=60)
    if comm.rank == 1:
        if how == "raises":
            raise KeyError("no such layer")
        return comm.close() if how == "closes" else None
    return who(comm.rebuild())


@pytest.mark.parametrize("how", ["raises", "closes", "exits"])
def test_a_loss_that_no_call_has_met_is_found(how):
    outcomes = ranks.run(leaving, 3, how)
    assert [each.status for each in outcomes] == [0, how == "raises", 0]
    assert outcomes[0].value == outcomes[2].value == ((0, 2), [0, 2])


def without_the_late(comm):
    while True:
        with contextlib.suppress(anycomm.CommTimeoutError):  # a busy machine may lack a majority
            return comm.rebuild(timeout=0.3)


def late(backend, how):
    comm = anycomm.init(backend, timeout=60)
    child = comm.split(0)
    pids = comm.all_gather_object(os.getpid())
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else apart.await_mark("without")
        errors = [attempt(comm.rebuild), attempt(comm.barrier), attempt(child.barrier)]
        errors.append(attempt(comm.rebuild))
        comm.abort("this must reach nobody")
        apart.mark("tried")
        return errors
    comm = without_the_late(comm)
    apart.mark("without")
    os.kill(pids[1], signal.SIGCONT)
    apart.await_mark("tried")
    time.sleep(0.2)
    assert comm.rebuild() is comm
    return who(comm)


@pytest.mark.parametrize(
    ("backend", "how"),
    [
        ("shm", "busy"),
        ("shm", "stopped"),
        pytest.param("torch-gloo", "stopped", marks=pytest.mark.slow),
    ],
)
def test_a_late_rank_is_left_out_and_cannot_carry_on(backend, how):
    first, errors, last = survivors(late, 3, backend, how)
    assert first == last == ((0, 2), [0, 2])
    assert all(errors)
    for kind, at_fault, text in errors[::3]:
        assert (kind, at_fault) == ("CommError", [1]) and "was left out" in text


def woken_with_addresses(call):
    """The others have told the late rank where their arrays are, and then reuse those."""
    comm = anycomm.init(timeout=60)
    pids = comm.all_gather_object(os.getpid())
    x, out = np.ones(1 << 20, np.uint8), np.zeros((3, 1 << 20), np.uint8)
    comm.gather(x)  # the second call of a size is the first to try a single copy
    comm.exchange([(x, 1)] * (comm.rank == 0), [(out[0], 0)] * (comm.rank == 1))
    if comm.rank == 1:
        sys.setswitchinterval(5)  # so that it wakes with the GIL, and has not heard of the fault
        ctypes.PyDLL(None).kill(os.getpid(), signal.SIGSTOP)
        error = attempt(comm.gather, x) if call == "gather" else attempt(comm.recv, out[0], 0)
        apart.mark("tried")
        return bool(error) or bool((out[0] == 1).all())
    if call == "gather":
        attempt(comm.gather, x, out=out, timeout=0.2)
    else:
        attempt(comm.send, x, 1, timeout=0.2)
    comm = without_the_late(comm)
    x[:] = out[:] = 7
    comm.barrier()
    os.kill(pids[1], signal.SIGCONT)
    apart.await_mark("tried")
    return bool((out == 7).all())


@pytest.mark.parametrize("call", ["gather", "recv"])
def test_a_rank_that_wakes_neither_writes_nor_trusts_the_others_memory(call):
    assert survivors(woken_with_addresses, 3, call) == [True] * 3


def cut_short(backend, call):
    address, rank = f"127.0.0.1:{os.environ['PORT']}", ranks.my_rank()
    comm, x = anycomm.connect(address, rank, 3, backend=backend, timeout=60), np.zeros(1 << 23)
    action = getattr(comm, call)
    action(x)
    if rank == 0:
        threading.Timer(0.2, apart.die).start()
    while not attempt(action, x):
        pass
    return who(comm.rebuild())


@pytest.mark.slow
@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "all_gather"])
@pytest.mark.parametrize("backend", ["torch-gloo", "paddle-gloo"])
def test_gloo_lets_go_of_a_message_that_a_death_has_cut_short(backend, call, monkeypatch):
    monkeypatch.setenv("PORT", str(free_port()))
    assert survivors(cut_short, 3, backend, call, dead=(0,)) == [((1, 2), [1, 2])] * 2


def stalled_build():
    """Simulated: Gloo does this if a peer dies between giving its address and connecting."""
    comm = anycomm.connect(
        f"127.0.0.1:{os.environ['PORT']}", ranks.my_rank(), 2, backend="paddle-gloo"
    )
    library = sys.modules["paddle"].base.core.ProcessGroupGloo
    create, library.create = library.create, lambda *_: time.sleep(1000)
    assert attempt(comm.all_reduce, np.ones(1), timeout=2)[0] == "CommTimeoutError"
    library.create = create
    return comm.rebuild().all_reduce(1, timeout=30)


@pytest.mark.slow
def test_a_paddle_group_that_never_connects_holds_up_no_later_one():
    assert ranks.values(stalled_build, 2, env={"PORT": str(free_port())}) == [2, 2]


def early():
    comm, error = anycomm.init(timeout=60), None
    if comm.rank == 0:
        error = attempt(comm.rebuild, timeout=0.2)
        apart.mark("gave up")
    apart.await_mark("gave up")
    return error, who(comm.rebuild())


@pytest.mark.parametrize("n", [2, 3])
def test_one_early_rank_evicts_nobody_and_may_try_again(n):
    (error, *_), groups = zip(*survivors(early, n), strict=True)
    assert error[:2] == ("CommTimeoutError", [*range(1, n)]) and "majority" in error[2]
    assert set(map(str, groups)) == {str((tuple(range(n)), list(range(n))))}


def second_death(backend, moment):
    comm = anycomm.init(backend, timeout=60)
    comm.barrier()
    if comm.rank == 3:
        time.sleep(0.1)
        apart.die()
    attempt(comm.barrier)
    if comm.rank == 0:
        owner, name = {
            "before its vote": (rebuild._Vote, "_ask"),
            "after its vote": (rebuild._Vote, "_wait"),
            "before it joins": (rebuild, "follow"),
            "as the backend starts": (startup, "_checker"),
            "as the library connects": (None, None),
        }[moment]
        if name:
            setattr(owner, name, lambda *_: apart.die())
        else:
            die_after_giving_an_address()
    return who(comm.rebuild())


def die_after_giving_an_address():
    from anycomm_torch._store import BootstrapStore

    gather = BootstrapStore._round
    BootstrapStore._round = lambda *args: (gather(*args), apart.die())


@pytest.mark.parametrize(
    ("backend", "moment"),
    [
        ("shm", "before its vote"),
        ("shm", "after its vote"),
        ("shm", "before it joins"),
        ("shm", "as the backend starts"),
        pytest.param("torch-gloo", "as the library connects", marks=pytest.mark.slow),
    ],
)
def test_another_rank_dies_during_the_rebuild(backend, moment):
    assert survivors(second_death, 4, backend, moment, dead=(0, 3)) == [((1, 2), [1, 2])] * 2


def failing_backend():
    comm = anycomm.init(timeout=60)
    attempt(comm.all_reduce, np.ones(1 + comm.rank))
    if comm.rank == 1:
        startup._checker = lambda *_: 1 / 0
        return attempt(comm.rebuild)[2]
    return who(comm.rebuild())


def test_a_member_whose_backend_cannot_start_drops_out():
    first, error, last = survivors(failing_backend, 3)
    assert first == last == ((0, 2), [0, 2]) and "ZeroDivisionError" in error


def children():
    comm = anycomm.init(timeout=60)
    pair, everyone = comm.split(comm.rank // 2), comm.split(0)
    with pytest.raises(ValueError, match="split that again"):
        pair.rebuild()
    comm.barrier()
    if comm.rank == 2:
        time.sleep(0.1)
        apart.die()
    attempt(comm.barrier)
    comm = comm.rebuild()
    assert attempt(everyone.barrier)[0] == "PeerLostError"
    assert who(pair) == ((0, 1), [0, 1])
    pair.abort()  # which is now nothing to do with the new communicator
    time.sleep(0.1)
    return who(comm.split(0, -comm.rank))


def test_children_are_not_rebuilt_and_those_without_the_lost_rank_go_on():
    assert survivors(children, 3, dead=(2,)) == [((0, 1), [1, 0])] * 2


def hub_killed():
    comm = anycomm.init(timeout=60)
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.1)
        for file in Path("/proc/self/task").glob("*/children"):
            for pid in file.read_text().split():
                os.kill(int(pid), signal.SIGKILL)
    attempt(comm.recv_object, 1 - comm.rank)
    return attempt(comm.rebuild)


def test_without_the_hub_it_says_so():
    for kind, _, text in ranks.values(hub_killed, 2):
        assert kind == "PeerLostError" and "only the hub can say who is in" in text


def refusing(backend):
    with anycomm.init(backend) as comm:
        errors = []
        for options in (
            [{}] if backend == "mpi" else [{"min_size": 0}, {"min_size": "2"}, {"timeout": 0}]
        ):
            with pytest.raises((TypeError, ValueError, anycomm.BackendUnavailableError)) as raised:
                comm.rebuild(**options)
            errors.append(str(raised.value))
        comm.barrier()
        return errors


def test_mpi_and_bad_arguments_are_refused_and_nothing_breaks():
    assert "an MPI launcher ends the whole job" in ranks.values(refusing, 2, "mpi")[0][0]
    errors = ranks.values(refusing, 2, "shm")[0]
    assert [text.split()[0] for text in errors] == ["min_size", "min_size", "timeout"]


def alone():
    comm = anycomm.init()
    assert comm.rebuild() is comm and comm.previous_ranks == (0,)
    assert "no other can join" in attempt(comm.rebuild, min_size=2)[2]
    comm.abort()
    return who(comm.rebuild())


def test_a_world_of_one_rebuilds():
    assert ranks.values(alone, 1) == [((0,), [0])]


# What is left behind


def resources():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("memfd:anycomm")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), maps


def settles_at(wanted):
    limit = time.monotonic() + 5
    while (now := resources()) != wanted and time.monotonic() < limit:
        time.sleep(0.01)
    return now


def again_and_again(backend, rounds):
    comm, arrays = anycomm.init(backend, timeout=60), []
    for turn in range(rounds):
        if turn == 2:
            time.sleep(0.3)
            before = resources()
        comm.barrier()
        x = np.ones(1 << 16)
        arrays.append(weakref.ref(x))
        comm.irecv(x, 1 - comm.rank)
        attempt(comm.all_reduce, np.ones(1 + comm.rank))
        del x
        comm = comm.rebuild()
    return before, settles_at(before), sum(array() is not None for array in arrays)


@pytest.mark.parametrize("backend", ["shm", SLOW_GLOO[0]])
def test_rebuilding_leaks_no_descriptor_thread_mapping_or_array(backend):
    for before, after, arrays in ranks.values(again_and_again, 2, backend, 8):
        assert (after, arrays) == (before, 0)
