import os
import threading
import time

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays
from anycomm.plugin import Adoption, LibraryGroup
from launched import attempt


def test_outside_a_parallel_job_there_is_nothing_to_test():
    report = anycomm.preflight()
    assert not report.tested
    assert "nothing to test" in str(report)
    with pytest.raises(ValueError, match="timeout"):
        anycomm.preflight(timeout=0)


def every_way(backend):
    from mpi4py import MPI

    with anycomm.init(backend) as comm:
        reports = [anycomm.preflight(), anycomm.preflight(comm), anycomm.preflight(MPI.COMM_WORLD)]
        comm.barrier()  # it was left open
    return reports


def test_it_takes_nothing_a_communicator_or_a_foreign_group():
    for reports in ranks.values(every_way, 3, "mpi"):
        assert [report.backend for report in reports] == ["shm", "mpi", "mpi"]
        for report in reports:
            assert report.tested and report.devices == ("cpu",) * 3
            assert "passed: 3 ranks on 1 host," in str(report)


def goes_wrong():
    with anycomm.init("shm") as comm:
        read = _arrays.to_numpy
        if comm.rank == 1:
            _arrays.to_numpy = lambda array: np.flip(read(array))
        disorder = attempt(anycomm.preflight, comm)
        comm.barrier()
        if comm.rank == 2:
            time.sleep(2.5)
        return disorder, attempt(anycomm.preflight, comm, timeout=1)


def test_a_wrong_order_and_a_late_rank_are_named_everywhere():
    for disorder, lateness in ranks.values(goes_wrong, 3):
        assert disorder[:2] == ("CommError", [1])
        assert "[2, 1, 0]" in disorder[2]
        assert lateness[:2] == ("CommTimeoutError", [2])


def simulated_groups():
    """Ranks 1 and 2 are in a library's group that fails in each way, and rank 0 is not."""
    with anycomm.init("shm") as comm:
        world = LibraryGroup("world", range(3), comm.all_gather_object, lambda: None)
        right = [rank.to_bytes(4) for rank in (1, 2)]

        def attempt_with(rows, barrier, timeout=60):
            pair = LibraryGroup("pair", [1, 2], lambda _: rows, barrier)
            groups = [world._replace(all_gather=lambda _: [bytes(4), *right]), pair]
            mine = groups if comm.rank else groups[:1]
            adoption = Adoption(comm.rank, 3, "shm", None, world.all_gather, lambda: mine)
            comm.barrier()
            return attempt(anycomm.preflight, adoption, timeout=timeout)

        def on_rank_2(action):
            return action if comm.rank == 2 else threading.Event().wait

        return {
            "well": attempt_with(right, lambda: None),
            "wrong": attempt_with(right[:: 1 if comm.rank == 1 else -1], threading.Event().wait),
            "raises": attempt_with(right, on_rank_2(lambda: 1 / 0)),
            "stuck": attempt_with(right, on_rank_2(lambda: None), timeout=2),
            "dies": attempt_with(right, on_rank_2(lambda: time.sleep(0.3) or os._exit(3))),
        }


def test_every_rank_hears_which_simulated_group_failed_and_where():
    outcomes = ranks.run(simulated_groups, 3, deadline=50)  # so no failure waited for its timeout
    for seen in (outcome.value for outcome in outcomes[:2]):
        assert seen["well"] is None
        assert seen["wrong"][:2] == seen["raises"][:2] == ("CommError", [2])
        assert "gather on the group pair of ranks 1, 2: on rank 2" in seen["wrong"][2]
        assert "ids as [2, 1]" in seen["wrong"][2]
        assert "barrier on the group pair" in seen["raises"][2]
        assert "ZeroDivisionError" in seen["raises"][2]
        assert seen["stuck"][:2] == ("CommTimeoutError", [1])
        assert "after 2 s in the barrier on the group pair" in seen["stuck"][2]
        assert seen["dies"][:2] == ("PeerLostError", [2])
    assert "failed in the group pair of ranks 1, 2: rank 2 died" in outcomes[1].value["dies"][2]


def on_a_gpu():
    with anycomm.init("cupy-nccl") as comm:
        return anycomm.preflight(comm).devices


def test_it_runs_on_the_communicators_simulated_gpu():
    assert ranks.values(on_a_gpu, 2, env=standin.env()) == [("cuda:0", "cuda:1")] * 2
