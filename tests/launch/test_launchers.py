"""Start-up with no configuration under each launcher, and what happens when it can't."""

import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

import anycomm
import launched
import ranks
from anycomm._launch.detect import detect
from hosts import ADDRESSES, CABLE, cluster
from launched import attempt, free_port, python

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def mpich():
    """MPICH's mpiexec and the python that goes with it."""
    default = ranks.TESTS.parent / ".venv-mpich" / "bin" / "python"
    found = Path(os.environ.get("ANYCOMM_TEST_MPICH_PYTHON", default)).absolute()
    assert found.exists(), "set ANYCOMM_TEST_MPICH_PYTHON to a python that has anycomm[mpich]"
    return [found.with_name("mpiexec"), "-hosts", "127.0.0.1", "-iface", "lo", "-n", 2], found


def pmi_port():
    return [*mpich()[0], "-pmi-port"]


def prterun(n=2):
    flags = ["--allow-run-as-root", "--map-by", ":oversubscribe", "--bind-to", "none"]
    return ["env", "OMPI_MCA_btl=self,sm", "prterun", *flags, "-n", n]


def plain(size, address="127.0.0.1", port=None, started=None):
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": port or free_port(), "WORLD_SIZE": size}
    return [python(RANK=rank, **meeting) for rank in started or range(size)]


def gathers(*backends):
    seen = [detect().launcher]
    for backend in backends:
        with anycomm.init(backend, timeout=90) as comm:
            ids = comm.all_gather(np.array(comm.rank)).tolist()
            seen.append([comm.backend, comm.rank, comm.local_rank, ids])
    return seen


def expected(launcher, size, *backends):
    ids = list(range(size))
    return [[launcher, *([backend, rank, rank, ids] for backend in backends)] for rank in ids]


def srun():
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2}
    step |= {"SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_NODELIST": "localhost"}
    return [python(SLURM_PROCID=rank, SLURM_LOCALID=rank, **step) for rank in range(2)]


def paddle():
    module = [sys.executable, "-m", "paddle.distributed.launch"]
    where = ["--host", "127.0.0.1", "--master", f"127.0.0.1:{free_port()}"]
    return [["env", "POD_IP=127.0.0.1", *module, *where, "--nproc_per_node", 2]]


def by_variables(*own, job=None, **shared):
    """Two ranks, with their number in each of the variables `own`."""
    identity = {job: uuid.uuid4().hex} if job else {}
    return [python(**dict.fromkeys(own, rank), **identity, **shared) for rank in range(2)]


LAUNCHERS = {
    "flux": lambda: by_variables(
        "FLUX_TASK_RANK", "PMI_RANK", job="FLUX_JOB_ID", FLUX_JOB_SIZE=2, PMI_SIZE=2
    ),
    "pals": lambda: by_variables("PALS_RANKID", job="PALS_APID", PALS_LOCAL_SIZE=2, WORLD_SIZE=2),
    "jsrun": lambda: by_variables(
        "JSM_NAMESPACE_RANK", job="PMIX_NAMESPACE", JSM_NAMESPACE_SIZE=2, JSM_NAMESPACE_LOCAL_SIZE=2
    ),
    "anycomm": lambda: [[sys.executable, "-m", "anycomm", "run", "-n", 2]],
    "env": lambda: plain(2),
    "slurm": srun,
    "paddle": paddle,
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_starts_twice_under(launcher):
    seen = launched.values(LAUNCHERS[launcher](), gathers, None, "shm")
    assert seen == expected(launcher, 2, "shm", "shm")


def test_no_launcher_is_a_world_of_one():
    assert launched.values([python()], gathers, None) == expected("none", 1, "shm")


def test_every_backend_in_one_job_under_open_mpi():
    seen = launched.values([[*ranks.mpirun(2), sys.executable]], gathers, *ranks.CPU_BACKENDS)
    assert seen == expected("openmpi", 2, *ranks.CPU_BACKENDS)


def test_starts_under_mpich():
    mpiexec, interpreter = mpich()
    seen = launched.values([[*mpiexec, interpreter]], gathers, "shm", "mpi")
    assert seen == expected("mpich", 2, "shm", "mpi")


@pytest.mark.slow
def test_every_backend_in_one_job_under_prterun():
    seen = launched.values([[*prterun(), sys.executable]], gathers, *ranks.CPU_BACKENDS)
    assert seen == expected("pmix", 2, *ranks.CPU_BACKENDS)


def test_starts_under_mpichs_pmi_port():
    seen = launched.values([[*pmi_port(), mpich()[1]]], gathers, "shm", "mpi", "shm")
    assert seen == expected("mpich", 2, "shm", "mpi", "shm")


SIZELESS = {
    "prterun": lambda: [*prterun(), sys.executable],
    "pmi-port": lambda: [*pmi_port(), mpich()[1]],
}
BESIDE_MPI = """
from mpi4py import MPI
import anycomm
with anycomm.init("mpi", timeout=60) as comm:
    assert (comm.rank, comm.size) == (MPI.COMM_WORLD.rank, 2)
assert MPI.COMM_WORLD.Dup().allreduce(1) == 2
"""


@pytest.mark.parametrize("launcher", SIZELESS)
def test_joins_beside_the_programs_own_mpi(launcher):
    result = ranks.command([*SIZELESS[launcher](), "-c", BESIDE_MPI])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("launcher", SIZELESS)
def test_check_joins_a_launcher_that_sets_no_size(launcher, tmp_path):
    check = ["check", "--backend", "mpi", "-k", "failure.abort", "--json", tmp_path / "check.json"]
    line, size = [*SIZELESS[launcher](), "-m", "anycomm", *check], {}
    if launcher == "prterun":
        assert "set WORLD_SIZE" in ranks.command(line).stderr
        size = {"WORLD_SIZE": "2", "ANYCOMM_ADDR": f"127.0.0.1:{free_port()}"}
    result = ranks.command(line, env=size)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "check.json").read_text())["settings"]["ranks"] == 2


@pytest.mark.parametrize(("backend", "launcher"), [("shm", "anycomm"), ("mpi", "openmpi")])
def test_anycomm_run_inside_prterun_starts_a_job_of_its_own(backend, launcher):
    inner = [sys.executable, "-m", "anycomm", "run", "-n", 2, "--backend", backend]
    assert launched.values([[*prterun(1), *inner]], gathers, None) == expected(launcher, 2, backend)


def test_prterun_on_two_hosts():
    with cluster() as hosts:
        flags = [
            "--prtemca",
            "plm_ssh_agent",
            hosts.remote_shell,
            "--host",
            ",".join(ADDRESSES[:2]),
        ]
        flags += ["--prtemca", "prte_launch_agent", Path(sys.executable).with_name("prted")]
        line = [*hosts.on(0), "prterun", "--allow-run-as-root", *flags, "-n", 2, sys.executable]
        seen = launched.values([line], gathers, None)
    assert seen == [["pmix", ["mpi", rank, 0, [0, 1]]] for rank in range(2)]


HIDDEN_LAUNCHER = """
import os, sys
import anycomm
from anycomm._launch import detect
# Only MPI, which reads the real environment, now knows of the launcher.
detect.detect.__defaults__ = ({},)
try:
    anycomm.init("mpi", timeout=60)
    sys.exit("a silent world of one")
except anycomm.BackendUnavailableError as error:
    assert "import mpi4py.MPI before init" in str(error), error
from mpi4py import MPI
for backend in ("shm", "mpi"):
    with anycomm.init(backend, timeout=60) as comm:
        assert comm.all_gather_object(MPI.COMM_WORLD.rank) == [0, 1]
"""


def test_a_launcher_that_only_mpi_knows():
    with cluster() as hosts:  # rank 0 opens a port, as nothing says that there is one host
        result = ranks.command([*hosts.on(0), *prterun(), sys.executable, "-c", HIDDEN_LAUNCHER])
    assert result.returncode == 0, result.stderr


def test_mpichs_pmi_port_on_two_hosts():
    (mpiexec, *_), interpreter = mpich()
    with cluster() as hosts:
        flags = ["-launcher", "rsh", "-launcher-exec", hosts.remote_shell, "-iface", CABLE]
        flags += ["-hosts", ",".join(ADDRESSES[:2]), "-pmi-port", "-n", 2]
        seen = launched.values([[*hosts.on(0), mpiexec, *flags, interpreter]], gathers, None)
    assert seen == [["mpich", ["mpi", rank, 0, [0, 1]]] for rank in range(2)]


def test_a_launcher_with_no_job_id_is_known_by_its_pmi_socket():
    script = "from anycomm._launch.detect import detect; print(detect().job)"
    ours, theirs = socket.socketpair()
    with ours, theirs, ranks.sandbox() as environ:
        line = [*python(PMI_RANK=1, PMI_SIZE=2, PMI_FD=0), "-c", script]
        job = subprocess.check_output(line, stdin=theirs, env=environ, text=True, timeout=60)
    assert job == f"process:{os.getpid()}\n"


def test_prterun_with_another_mpi_library_makes_no_world_of_one():
    """With the size given, only the mpi backend needs the right library."""
    script = "import anycomm; print('size', anycomm.init('shm', timeout=60).size)"
    result = ranks.command([*prterun(), mpich()[1], "-c", script])
    assert result.returncode != 0 and "size 1" not in result.stdout
    told = {"WORLD_SIZE": "2", "ANYCOMM_ADDR": f"127.0.0.1:{free_port()}"}
    result = ranks.command([*prterun(), mpich()[1], "-c", script], env=told)
    assert result.stdout.count("size") == 2 and "1" not in result.stdout, result.stderr


def test_prterun_with_one_rank():
    assert launched.values([[*prterun(1), sys.executable]], gathers, "mpi") == expected(
        "pmix", 1, "mpi"
    )


CROSSED = """
import sys, anycomm, launched
job, late = sys.argv[1:]
launched.together("up", 4)
if late == "True":
    import time; time.sleep(0.5)
with anycomm.init("shm", timeout=60) as comm:
    assert comm.all_gather_object(job) == [job] * 2
"""


def test_two_pmi_jobs_on_one_host_stay_apart():
    """One job's rank 0 and the other's rank 1 come first."""
    lines = []
    for late in range(2):
        job = by_variables("PMI_RANK", job="FLUX_JOB_ID", PMI_SIZE=2)
        lines += [[*line, "-c", CROSSED, late, rank == late] for rank, line in enumerate(job)]
    with launched.commands(lines) as jobs:
        assert jobs.wait() == [0] * 4, jobs.output()


def is_refused():
    return attempt(anycomm.init, timeout=60)


def test_pmi_variables_with_no_job_id_need_an_address():
    for _, _, text in launched.values(by_variables("PMI_RANK", PMI_SIZE=2), is_refused):
        assert "nothing tells this job from another: set ANYCOMM_ADDR" in text
    lines = by_variables("PMI_RANK", PMI_SIZE=2, ANYCOMM_ADDR=f"127.0.0.1:{free_port()}")
    assert launched.values(lines, gathers, None) == expected("mpich", 2, "shm")


def fails_once():
    seen = gathers(None)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)
    return seen


@pytest.mark.slow
def test_torchrun_inside_mpirun_and_its_restart():
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"]
    launcher = [*ranks.mpirun(1), *TORCHRUN, *flags, "--master-port", free_port()]
    assert launched.values([launcher], fails_once) == expected("torchrun", 2, "shm")


def refuses_mpi():
    return attempt(anycomm.init, "mpi", timeout=60), gathers("shm")[1][3]


@pytest.mark.parametrize("launcher", ["mpich", "pmi-port", "env"])
def test_a_launcher_that_the_mpi_library_does_not_know_is_refused(launcher, tmp_path):
    mpiexec = pmi_port() if launcher == "pmi-port" else mpich()[0]
    lines = plain(2) if launcher == "env" else [[*mpiexec, sys.executable]]
    seen = launched.values(lines, refuses_mpi, env=ranks.temporary_files_in(tmp_path))
    assert len(seen) == 2
    for (kind, _, text), ids in seen:
        assert (kind, ids) == ("BackendUnavailableError", [0, 1])
        assert "mpirun" in text


def test_one_host_needs_no_free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        seen = launched.values(plain(2, port=taken.getsockname()[1]), gathers, None)
    assert seen == expected("env", 2, "shm")


def waits_in_vain(started):
    launched.together("up", started)
    return attempt(anycomm.init, "shm", timeout=2)


@pytest.mark.parametrize(("started", "absent"), [((0, 2), 1), ((1, 2), 0)])
def test_a_rank_that_never_starts_is_named(started, absent):
    seen = launched.values(plain(3, started=started), waits_in_vain, 2)
    assert [error[:2] for error in seen] == [["CommTimeoutError", [absent]]] * 2
    assert all(f"rank {absent}" in error[2] for error in seen)


def waits_for_ever():
    print("waiting", flush=True)
    anycomm.init("shm", timeout=float("inf"))


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_init(rank):
    with launched.start(plain(2, started=[rank]), waits_for_ever) as job:
        job.interrupt()
        assert job.wait(10) == [-signal.SIGINT]
        assert "KeyboardInterrupt" in job.output()


def test_ctrl_c_ends_the_wait_for_torchruns_store():
    agent = {"TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    agent["LOCAL_WORLD_SIZE"] = "1"  # the ranks of one host would meet without the store
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(90)
        lines = plain(2, port=mute.getsockname()[1], started=[1])
        with launched.start(lines, waits_for_ever, env=agent) as job, mute.accept()[0]:
            job.interrupt()
            assert job.wait(20) == [-signal.SIGINT], job.output()
