import time

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays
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


def on_a_gpu():
    with anycomm.init("cupy-nccl") as comm:
        return anycomm.preflight(comm).devices


def test_it_runs_on_the_communicators_simulated_gpu():
    assert ranks.values(on_a_gpu, 2, env=standin.env()) == [("cuda:0", "cuda:1")] * 2
