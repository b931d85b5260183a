import time
from itertools import product

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _introspect


def adopt_parts(backend):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    part = world.Split(world.rank % 2, -world.rank)
    pending = part.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    with anycomm.adopt(part) as comm:
        assert (comm.rank, comm.size, comm.backend) == (part.rank, part.size, "mpi")
        got = comm.exchange(
            [(np.array(world.rank), (comm.rank + 1) % comm.size)],
            [(np.array(-1), (comm.rank - 1) % comm.size)],
        )
        members = comm.all_gather_object(world.rank)
        assert anycomm.preflight(part) is not None
    assert not pending.Test(), "the owner's wildcard receive took one of our messages"
    part.barrier()
    part.send("still working", part.rank)
    with pytest.raises(ValueError, match="COMM_NULL"):
        anycomm.adopt(MPI.COMM_NULL)
    return members, int(got[0]), pending.wait()


def test_adopting_keeps_the_ranks_and_leaves_the_original_working():
    assert ranks.values(adopt_parts, 3, "mpi") == [
        ([2, 0], 2, "still working"),
        ([1], 1, "still working"),
        ([2, 0], 0, "still working"),
    ]


def test_an_unknown_object_is_refused():
    with pytest.raises(TypeError, match=r"can't adopt a builtins\.dict; pass an mpi4py"):
        anycomm.adopt({})


def reduce_in_pieces(backend):
    """More than MPI is given at once, with ranks that disagree on working in place."""
    with anycomm.init(backend) as comm:
        x = np.arange(5 << 20, dtype="int32")
        for options in ({}, {"async_op": True}):
            for call in (comm.all_reduce, lambda *a, **k: comm.reduce(*a, root=1, **k)):
                out = np.zeros_like(x) if comm.rank == 0 else None
                result = call(x + comm.rank, "sum", out=out, **options)
                result = result.wait() if options else result
                assert _introspect.last_path(comm) == "native"
                assert (result is None and comm.rank == 0) or np.array_equal(result, 2 * x + 1)
        return comm.all_reduce(np.full(64, 100, "int8"))[0], _introspect.last_path(comm)


def test_large_reductions_are_native_and_narrow_ones_wrap():
    assert ranks.values(reduce_in_pieces, 2, "mpi") == [(-56, "generic")] * 2


def start_single_threaded(backend):
    import mpi4py

    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI

    with pytest.raises(anycomm.BackendUnavailableError, match="MPI_THREAD_MULTIPLE"):
        anycomm.init(backend)
    return MPI.COMM_WORLD.allgather(1)


def test_an_mpi_that_is_not_thread_safe_is_refused():
    assert ranks.values(start_single_threaded, 2, "mpi") == [[1, 1]] * 2


def overlap_on_some_ranks(backend, async_op):
    def finish(result):
        return result.wait() if async_op else result

    checked = 0
    with anycomm.init(backend) as comm:
        for count, in_place in product((3, 1 << 16, (4 << 20) + 1), ((), (0,), (1,), (0, 1))):
            rows = np.arange(2 * count, dtype="int32").reshape(2, count)
            x, gathered = rows[comm.rank].copy(), np.zeros_like(rows)
            reduced = x if comm.rank in in_place else np.zeros_like(x)
            finish(comm.all_reduce(x, out=reduced, async_op=async_op))
            assert np.array_equal(reduced, rows.sum(0))
            assert reduced is x or np.array_equal(x, rows[comm.rank])
            x = gathered[comm.rank] if comm.rank in in_place else x
            x[:] = rows[comm.rank]
            assert np.array_equal(finish(comm.all_gather(x, out=gathered, async_op=async_op)), rows)
            checked += _introspect.last_path(comm) == "native"
    return checked


@pytest.mark.parametrize("async_op", [False, True])
def test_each_rank_may_work_in_place_or_not(async_op):
    assert ranks.values(overlap_on_some_ranks, 2, "mpi", async_op) == [12, 12]


def needed_while_waiting(backend, folder):
    """Rank 0 can't leave MPI until rank 1 calls it again, but that is waiting for rank 0: in shared
    memory, and then outside anycomm."""
    with anycomm.init(backend, timeout=20) as comm:
        from mpi4py import MPI

        def meet_by_files():
            (folder / str(comm.rank)).touch()
            while len(list(folder.iterdir())) < 2:
                time.sleep(0.01)

        seen = []
        for meet in (comm.barrier, meet_by_files):
            x = np.full(1, comm.rank)
            request = MPI.COMM_WORLD.Irecv(x, 0) if comm.rank else MPI.REQUEST_NULL
            comm.barrier()
            if comm.rank == 0:
                time.sleep(0.05)
                MPI.COMM_WORLD.Ssend(x, 1)
            meet()
            request.Wait()
            seen.append(x.item())
        return seen


def test_a_rank_that_waits_elsewhere_keeps_mpi_moving(tmp_path):
    assert ranks.values(needed_while_waiting, 2, "mpi", tmp_path) == [[0, 0]] * 2
