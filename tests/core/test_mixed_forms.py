"""Each rank chooses between the compiled call and the Python one, so the two must work together."""

import time

import numpy as np
import pytest

import anycomm
import ranks
from anycomm.plugin import Adoption


def mix_paths(backend, check):
    """Rank 0 is always on the compiled path."""
    with anycomm.init(backend, check=check) as comm:
        rank, peer = comm.rank, 1 - comm.rank
        for other in ("short", "x" * 1000, "y" * 500_000, np.arange(9), np.arange(90_000)):
            first, second = comm.all_gather_object({"n": 1} if rank == 0 else other)
            assert first == {"n": 1} and np.array_equal(second, other)
        for count in (3, 100_000):

            def array(value, count=count):
                return np.full(2 * count, value)[::2] if rank else np.full(count, value)

            assert (comm.all_reduce(array(rank + 1)) == 3).all()
            assert (comm.all_gather(array(rank))[peer] == peer).all()
            assert (comm.exchange([(array(rank), peer)], [(array(9), peer)])[0] == peer).all()
            sent = comm.isend(array(rank), peer)
            assert (comm.irecv(array(9), peer).wait() == peer).all()
            sent.wait()
            total = comm.all_reduce(np.ones(count), async_op=bool(rank))
            assert ((total.wait() if rank else total) == 2).all()
    return True


@pytest.mark.parametrize("check", [None, False])
@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_ranks_may_take_different_paths(backend, check):
    assert all(ranks.values(mix_paths, 2, backend, check))


def test_adopt_has_a_deadline_that_the_groups_own_library_lacks():
    never = Adoption(0, 2, "shm", None, lambda data: time.sleep(3))
    with pytest.raises(anycomm.CommTimeoutError, match="in adopt") as caught:
        anycomm.adopt(never, timeout=0.2)
    assert caught.value.ranks == (1,)
