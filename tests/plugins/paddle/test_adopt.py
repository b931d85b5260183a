"""anycomm beside Paddle's own process groups, and adopting them."""

import numpy as np
import pytest

import anycomm
import ranks


def start_paddle(comm):
    """Paddle's own start-up, at a store of ours, since its server listens on every interface."""
    import paddle

    from anycomm_paddle import _store
    from anycomm_paddle._library import environment

    address = comm.broadcast_object(_store.serve("127.0.0.1"))
    store, fresh = _store._connect(address, []), _store._connect(address, [])
    store.set(address.secret, f"default {comm.size} no-gid")
    fresh.set(address.secret, f"subgroup {comm.size} no-gid")
    paddle.base.core.create_or_get_global_tcp_store = lambda: store
    endpoints = [f"127.0.0.1:{1 + rank}" for rank in range(comm.size)]  # only counted
    variables = {
        "PADDLE_TRAINER_ID": str(comm.rank),
        "PADDLE_TRAINERS_NUM": str(comm.size),
        "PADDLE_CURRENT_ENDPOINT": endpoints[comm.rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with environment(variables):
        dist = paddle.distributed
        world = dist.init_parallel_env()
        # Paddle's Gloo groups share some keys, so new_group may read the default group's addresses.
        dist.collective._set_default_store(fresh)
        return world, dist.new_group([0, 2]), dist.new_group([1])


def preflight_calls(group):
    """The methods of Paddle's own process group that preflight calls."""
    real, calls = group.process_group, []

    class Recorder:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(real, name)

    group._pg = Recorder()
    anycomm.preflight(group)
    group._pg = real
    return calls


def job():
    import paddle
    import paddle.distributed as dist

    def theirs(group=None):
        x = paddle.to_tensor([1])
        dist.all_reduce(x, group=group)
        return x.item()

    def ours(comm):
        sources = comm.exchange(
            [(np.array(rank), (comm.rank + 1) % comm.size)],
            [(np.array(-1), (comm.rank - 1) % comm.size)],
        )
        members = comm.all_gather(paddle.to_tensor(rank)).tolist()
        assert sources[0] == members[comm.rank - 1]
        return comm.backend, comm.rank, members

    found, rank = {}, ranks.my_rank()
    with anycomm.init("paddle-gloo", timeout=100) as before:
        ours(before)
        found["initialised by us"] = dist.is_initialized()
        world, pair, alone = start_paddle(before)
        found["before"] = ours(before), theirs()
    with anycomm.init("paddle-gloo", timeout=100) as after:
        found["after"] = ours(after), theirs()
    found["ids"] = world.id, pair.id
    for name, group in (("world", world), ("pair", pair)):
        if group.rank < 0:
            with pytest.raises(ValueError, match="not in the Paddle group"):
                anycomm.adopt(group)
            continue
        with anycomm.adopt(group) as comm:
            found[name] = [ours(comm), theirs(group)]
        found[f"{name} preflight"] = preflight_calls(group)
        found[name].append(theirs(group))
    if rank == 1:
        with anycomm.adopt(alone) as comm:
            found["alone"] = ours(comm)
        assert not anycomm.preflight(alone).tested
    return found


@pytest.fixture(scope="module")
def found():
    return ranks.values(job, 3, deadline=200)


@pytest.mark.parametrize("when", ["before", "after"])
def test_init_works_around_paddles_own(found, when):
    assert [f[when] for f in found] == [(("paddle-gloo", r, [0, 1, 2]), 3) for r in range(3)]


def test_the_default_group_and_the_users_ids_are_left_alone(found):
    assert not any(f["initialised by us"] for f in found)
    assert all(f["ids"][0] == 0 and f["ids"][1] < 100 for f in found)


def test_adopting_the_world_leaves_it_working(found):
    assert [f["world"] for f in found] == [[("paddle-gloo", r, [0, 1, 2]), 3, 3] for r in range(3)]


def test_adopting_a_subgroup_needs_only_its_members(found):
    first, last = ([("paddle-gloo", rank, [0, 2]), 2, 2] for rank in range(2))
    assert [f.get("pair") for f in found] == [first, None, last]


def test_preflight_ends_with_a_gather_and_a_barrier_on_paddles_group(found):
    for calls in (found[1]["world preflight"], found[2]["pair preflight"]):
        assert calls[-2:] == ["all_gather_into_tensor", "barrier"]


def test_adopting_a_group_of_one(found):
    assert found[1]["alone"] == ("paddle-gloo", 0, [1])
