"""The suite passes on the real libraries."""

import pytest

import ranks

BACKENDS = ",".join(ranks.CPU_BACKENDS)


@pytest.mark.parametrize(("backend", "n"), [("mpi", 4), ("shm", 5)])
@pytest.mark.slow
def test_the_quick_backends_conform_at_more_ranks(check, backend, n):
    run = check("--backend", backend, "--array", "numpy", "--timeout", "120", mpirun=n)
    assert run.status == 0, run.output
    assert len(run.results("passed", backend)) > 150


@pytest.mark.parametrize("n", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4, 5))])
def test_the_cpu_backends_conform(check, n):
    run = check("--backend", BACKENDS, "--timeout", "120", mpirun=n)
    assert run.status == 0, run.output
    assert not run.results("failed")
    for backend in ranks.CPU_BACKENDS:
        passed = {result["case"] for result in run.results("passed", backend)}
        assert {"framework.calls.torch", "framework.calls.paddle", "framework.calls.jax"} <= passed
        assert len(passed) > 150
        assert backend == "mpi" or {"connect.invitation", "rebuild.unchanged"} <= passed
        assert backend in run.output
    expected = {f"needs {more} ranks" for more in (2, 3) if more > n}
    expected |= {"a launcher ends the job when a rank is killed"} if n > 1 else set()
    expected |= {"jax has no views", "it reaches only the ranks of an MPI launcher"}
    assert {result["message"] for result in run.results("skipped")} == expected


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)
def test_buffers_over_2_gib(check, backend):
    run = check("--backend", backend, "--huge", "-k", "huge.", deadline=3500)
    assert run.status == 0, run.output
    assert not run.results("skipped")
