"""The inits, adopts and torch groups of a job share one hub process."""

import contextlib
import os
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import anycomm
import launched
import ranks
from anycomm.plugin import Adoption
from hosts import CABLE, NAMES, cluster
from launched import attempt, python


def hubs():
    """The process ids of this test's hubs."""
    found = []
    for pid in ranks.tagged(os.environ["ANYCOMM_TEST_TAG"]):
        with contextlib.suppress(OSError):
            if b"anycomm._control.hub import" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return sorted(found)


def counted(comm):
    """The hubs at a moment when no rank is starting or closing anything."""
    comm.barrier()
    found = hubs()
    comm.barrier()
    return found


def soon(test):
    limit = time.monotonic() + 20
    while not test() and time.monotonic() < limit:
        time.sleep(0.01)
    return bool(test())


def adopt(world, members, backend="shm"):
    """A communicator of these ranks in this order, with a session of its own. All ranks call it."""
    inside = world.rank in members
    part = world.split(0 if inside else None, key=members.index(world.rank) if inside else 0)
    if part is None:
        return None
    with part:
        return anycomm.adopt(Adoption(part.rank, part.size, backend, None, part.all_gather_object))


def total(comm):
    return comm.all_reduce(np.ones(1, int)).item()


def open_many():
    world = anycomm.init("shm")
    first = counted(world)
    comms = [anycomm.init("shm"), *(adopt(world, m) for m in ([0, 1], [2, 1], [1, 2, 0]))]
    return first, counted(world), [comm and total(comm) for comm in comms]


def test_inits_and_adopts_share_a_hub_whoever_is_their_rank_0():
    firsts, lasts, totals = zip(*ranks.values(open_many, 3), strict=True)
    assert len(firsts[0]) == 1 and lasts == firsts
    assert totals == ([3, 2, None, 3], [3, 2, 2, 3], [3, None, 2, 3])


def test_they_share_it_with_a_token():
    for first, last, _ in ranks.values(open_many, 3, env={"ANYCOMM_TOKEN": "sesame"}):
        assert len(first) == 1 and last == first


def torch_groups():
    import torch
    import torch.distributed as dist

    import anycomm_torch

    anycomm_torch.register()
    store = dist.FileStore(os.environ["STORE"], 3)
    dist.init_process_group("anycomm", store=store, rank=ranks.my_rank(), world_size=3)
    sums = []
    for members in ([0, 1], [1, 2], [0, 1, 2]):
        group = dist.new_group(members)
        if dist.get_rank() in members:
            dist.all_reduce(x := torch.ones(1), group=group)
            sums.append(x.item())
    count = len(hubs())
    dist.barrier()
    dist.destroy_process_group()
    return count, sums


@pytest.mark.slow
def test_torchs_new_groups_share_a_hub(tmp_path):
    seen = ranks.values(torch_groups, 3, env={"STORE": str(tmp_path / "store")})
    assert seen == [(1, [2, 3]), (1, [2, 2, 3]), (1, [2, 3])]


def lose_the_starter():
    world = anycomm.init("shm")
    pair, before = adopt(world, [1, 2]), counted(world)
    if world.rank == 0:
        time.sleep(0.3)  # for the others to leave the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    error = attempt(world.barrier)
    world.close()
    later = adopt(pair, [1, 0])
    return error[:2], total(pair), total(later), counted(pair) == before


def test_the_hub_outlives_the_rank_that_started_it_and_takes_new_sessions():
    _, *survivors = ranks.run(lose_the_starter, 3)
    for outcome in survivors:
        assert outcome.value == (("PeerLostError", [0]), 2, 2, True), outcome.output


def fail_and_go_on():
    broken = anycomm.init("shm")
    before = counted(broken)
    error = attempt(broken.all_gather, np.zeros(1 + broken.rank))
    with anycomm.init("shm") as later:
        return error[0], total(later), counted(later) == before


def test_a_later_session_does_not_inherit_a_fault():
    assert ranks.values(fail_and_go_on, 2) == [("MismatchError", 2, True)] * 2


def fail_to_start():
    with anycomm.init("shm") as world:
        before = counted(world)
        alone = Adoption(0, 2, "shm", None, lambda data: [data, data])
        error = attempt(anycomm.adopt, alone, timeout=0.2)
        return error[:2], total(world), counted(world) == before


def test_a_failed_start_leaves_the_hub_to_the_others():
    assert ranks.values(fail_to_start, 2) == [(("CommTimeoutError", [1]), 2, True)] * 2


def held():
    children = Path(f"/proc/self/task/{os.getpid()}/children")  # lists zombies too
    listed = children.read_text() if children.exists() else ""
    return len(os.listdir("/proc/self/fd")), threading.active_count(), listed


def close_in_turn():
    before = held()
    world = anycomm.init("shm")
    (hub,) = counted(world)
    pair = adopt(world, [1, 2])
    world.close()
    if pair:
        time.sleep(1)  # rank 0, which started the hub, has nothing open by now
        assert (total(pair), counted(pair)) == (2, [hub])
        pair.close()
    return soon(lambda: not hubs() and held() == before)


def test_the_hub_ends_with_the_last_session_and_is_reaped():
    assert ranks.values(close_in_turn, 3) == [True] * 3


def come_and_go():
    with anycomm.init("shm") as world:
        (hub,) = counted(world)
        before = len(os.listdir(f"/proc/{hub}/fd"))
        world.barrier()
        for _ in range(30):
            anycomm.init("shm").close()
        released = soon(lambda: len(os.listdir(f"/proc/{hub}/fd")) <= before)
        return released, counted(world) == [hub]


def test_the_hub_keeps_no_descriptor_of_a_closed_session():
    assert ranks.values(come_and_go, 2) == [(True, True)] * 2


def replace_the_hub(how):
    old = anycomm.init("shm")
    (hub,) = counted(old)
    if old.rank == 0:
        time.sleep(0.3)  # for the other rank to leave the barrier
        if how == "full":
            resource.prlimit(hub, resource.RLIMIT_NOFILE, (64, 64))
        else:
            os.kill(hub, getattr(signal, how))
    if how == "SIGKILL":
        assert soon(lambda: attempt(old.barrier))
    with anycomm.init("shm") as second, anycomm.init("shm") as third:
        seen = total(second), total(third), len(set(counted(third)) - {hub})
    if old.rank == 0 and how == "SIGSTOP":
        os.kill(hub, signal.SIGCONT)
    return seen


def test_a_hub_that_is_dead_stopped_or_full_is_replaced_once():
    for how in ("SIGKILL", "SIGSTOP", "full"):
        assert ranks.values(replace_the_hub, 2, how) == [(2, 2, 1)] * 2, how


def outlast_a_child():
    world = anycomm.init("shm")
    anycomm.init("shm").close()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    world.close()
    ended = soon(lambda: not hubs())
    os.close(writer)
    os.waitpid(child, 0)
    return ended


def test_a_forked_child_does_not_keep_the_hub_alive():
    assert ranks.values(outlast_a_child, 2) == [True, True]


def groups_on_each_host():
    os.environ["GLOO_SOCKET_IFNAME"] = CABLE
    world = anycomm.init("torch-gloo", timeout=90)
    comms = [adopt(world, [1, 3], "torch-gloo")]
    counts = [len(counted(world))]
    comms += [adopt(world, [2, 3]), adopt(world, [3, 2]), adopt(world, [3, 0], "torch-gloo")]
    counts.append(len(counted(world)))
    return counts, [total(comm) for comm in comms if comm]


@pytest.mark.slow
def test_a_host_gets_a_hub_only_if_it_has_a_groups_rank_0_and_then_only_one():
    job = {"WORLD_SIZE": 4, "MASTER_ADDR": NAMES[0], "MASTER_PORT": 29500}
    with cluster() as hosts:
        lines = [[*hosts.on(rank // 2), *python(RANK=rank, **job)] for rank in range(4)]
        seen = launched.values(lines, groups_on_each_host)
    assert seen == [[[1, 2], [2] * groups] for groups in (1, 1, 2, 4)]
