"""Jobs on two hosts, each a set of namespaces with its own network, name and shared memory."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import anycomm
import launched
from hosts import ADDRESSES, CABLE, NAMES, PORT, cluster
from launched import attempt, python

GLOOS = ("torch-gloo", "paddle-gloo")
ANYCOMM = ["-m", "anycomm"]


@pytest.fixture
def hosts():
    with cluster() as made:
        yield made


def torchrun(hosts, each):
    flags = ["--nnodes", 2, "--nproc-per-node", each, "--master-addr", NAMES[0]]
    module = [sys.executable, "-m", "torch.distributed.run"]
    return [[*hosts.on(host), *module, *flags, "--node-rank", host] for host in range(2)]


def summary(comm):
    total = comm.all_reduce(np.array([comm.rank + 1])).item()
    return [comm.backend, comm.local_rank, total, comm.all_gather_object(socket.gethostname())]


def ordeal(*backends):
    """Start-up, a mismatch and a cut cable, in one job: starting one is the dear part."""
    seen = {"shm": attempt(anycomm.init, "shm", timeout=90)}
    with anycomm.init(timeout=90) as comm:
        seen["default"] = summary(comm)
    for backend in backends:
        comm = anycomm.init(backend, timeout=90)
        seen[backend] = summary(comm)
        began = time.monotonic()
        error = attempt(disagree, comm)
        seen[f"{backend} mismatch"] = [error, time.monotonic() - began]
        comm.close()
    comm = anycomm.init(backends[0], timeout=90)
    comm.barrier()
    set_cable("down", comm)
    began = time.monotonic()
    error = attempt(comm.all_gather, np.zeros(4), timeout=2)
    seen["cut"] = [error, time.monotonic() - began]
    set_cable("up", comm)  # for the launcher's sake
    return seen


def set_cable(state, comm):
    launched.together(f"before-{state}", comm.size)
    if comm.rank == 3:
        subprocess.run(["ip", "link", "set", CABLE, state], check=True)
    launched.together(f"after-{state}", comm.size)


def disagree(comm):
    comm.all_gather(np.zeros(4, np.int32 if comm.rank == 3 else np.float32))
    comm.close()


@pytest.mark.parametrize("backends", [("mpi",), GLOOS], ids=["mpirun", "plain variables"])
def test_two_hosts_of_two_ranks(hosts, backends):
    lines = hosts.job(backends[0], [0, 0, 1, 1])
    seen = launched.values(lines, ordeal, *backends)
    assert len(seen) == 4
    for rank, own in enumerate(seen):
        assert own["shm"][0] == "BackendUnavailableError"
        assert "it needs one host" in own["shm"][2]
        assert own["shm"][2].endswith("\n  hosts: ranks 0, 1 on alpha; ranks 2, 3 on beta")
        assert own["default"] == own[backends[0]]
        for backend in backends:
            assert own[backend] == [backend, rank % 2, 10, ["alpha", "alpha", "beta", "beta"]]
            error, seconds = own[f"{backend} mismatch"]
            assert error[:2] == ["MismatchError", [3]], error
            assert error[2].endswith("\n  hosts: rank 3 on beta"), error
            assert seconds < 5
        error, seconds = own["cut"]
        assert error[0] in ("CommTimeoutError", "PeerLostError"), error
        assert error[1] == ([2, 3] if rank < 2 else [0, 1]), error
        assert error[2].endswith("ranks 2, 3 on beta" if rank < 2 else "ranks 0, 1 on alpha")
        assert seconds < 2 + 5


def cut_while_waiting():
    import torch  # noqa: F401  (so that the import doesn't count against the timeout)

    launched.together("imported", 4)
    comm = anycomm.init("torch-gloo", timeout=20)
    comm.barrier()
    set_cable("down", comm)
    began = time.monotonic()
    seen = [attempt(comm.all_gather, np.zeros(4)), time.monotonic() - began]
    set_cable("up", comm)
    return seen


@pytest.mark.slow
def test_a_cut_link_is_noticed_before_the_timeout(hosts):
    seen = launched.values(hosts.plain([0, 0, 1, 1]), cut_while_waiting)
    assert [error[:2] for error, _ in seen] == [
        ["PeerLostError", r] for r in [[2, 3]] * 2 + [[0, 1]] * 2
    ]
    assert all(seconds < 20 for _, seconds in seen)


def beside_torch():
    """Before the user's own group, after it, and through it."""
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = CABLE
    with anycomm.init(timeout=90) as comm:
        seen = [summary(comm)]
    dist.init_process_group("gloo")
    with anycomm.init(timeout=90) as comm:
        seen.append(summary(comm))
    with anycomm.adopt(dist.group.WORLD) as comm:
        seen.append(summary(comm))
    dist.destroy_process_group()
    return seen


@pytest.mark.parametrize("launcher", ["torchrun", "plain variables"])
@pytest.mark.slow
def test_torchs_default_group_may_hold_the_port(hosts, launcher):
    lines = torchrun(hosts, 1) if launcher == "torchrun" else hosts.plain([0, 1])
    assert launched.values(lines, beside_torch) == [[["torch-gloo", 0, 3, list(NAMES[:2])]] * 3] * 2


def starts(timeout):
    """shm is refused only once the ranks have met, so it shows that cheaply."""
    launched.together("up", 2)
    return attempt(lambda: anycomm.init("shm", timeout=timeout).close())


def meets_and_frees_the_port():
    error = starts(60)
    with socket.socket() as sock:
        sock.bind(("", PORT))
    return error[0]


def test_the_port_is_free_afterwards(hosts):
    lines = hosts.plain([0, 1], ADDRESSES[0], ANYCOMM_TOKEN="sesame")
    assert launched.values(lines, meets_and_frees_the_port) == ["BackendUnavailableError"] * 2


def test_slurms_node_list_is_enough(hosts):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2}
    step |= {"SLURM_STEP_NODELIST": ",".join(NAMES[:2]), "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    lines = [[*hosts.on(h), *python(SLURM_PROCID=h, SLURM_NODEID=h, **step)] for h in range(2)]
    assert [e[0] for e in launched.values(lines, starts, 60)] == ["BackendUnavailableError"] * 2


def test_one_host_needs_no_name_service_and_no_network(hosts):
    subprocess.run([*hosts.on(0), "ip", "link", "set", "lo", "down"], check=True)
    assert launched.values(hosts.plain([0, 0], "nowhere.invalid"), starts, 60) == [None, None]


def test_a_name_that_does_not_resolve(hosts):
    first, second = launched.values(hosts.plain([0, 1], "nowhere.invalid"), starts, 2)
    assert first[:2] == ["CommTimeoutError", [1]]
    assert "'nowhere.invalid' does not resolve on beta; set MASTER_ADDR" in second[2]


def finds_the_port_taken():
    with socket.create_server(("", PORT)):
        error = starts(2)
        launched.together("done", 2)
    return error


def test_a_port_that_is_taken(hosts):
    seen = launched.values(hosts.plain([0, 1], LOCAL_WORLD_SIZE=1), finds_the_port_taken)
    assert len(seen) == 2
    for _, _, text in seen:
        assert f"{PORT}" in text and "is taken" in text and "MASTER_PORT" in text


def only_rank_0_calls_init():
    if os.environ["OMPI_COMM_WORLD_RANK"] != "0":
        time.sleep(300)
    anycomm.init(timeout=1)


def test_mpi_init_cannot_hang_in_silence(hosts):
    with launched.start(hosts.mpirun([0, 1]), only_rank_0_calls_init) as job:
        assert job.wait(60) != [0]
        assert "in MPI_Init" in job.output()


@pytest.mark.slow
def test_doctor_finds_a_wrong_interface_and_marks_the_difference(hosts):
    lines = hosts.plain([0, 1])
    lines[1][-1:-1] = ["NCCL_SOCKET_IFNAME=ib"]
    with launched.commands(
        [[*line, *ANYCOMM, "doctor", "--backend", GLOOS[0]] for line in lines]
    ) as job:
        assert job.wait() == [0, 0], job.output()
        assert "2 ranks on 2 hosts" in job.output()
        assert "* NCCL_SOCKET_IFNAME=ib" in job.output()
        assert "(interface, rank 1): NCCL_SOCKET_IFNAME=ib names none" in job.output()


@pytest.mark.parametrize(
    "backends",
    [("mpi",), pytest.param(GLOOS, marks=pytest.mark.slow)],
    ids=["mpirun", "plain variables"],
)
@pytest.mark.slow
def test_some_conformance_on_two_hosts_of_two_ranks(hosts, backends):
    lines = hosts.job(backends[0], [0, 0, 1, 1])
    file = hosts.folder / "check.json"
    check = [*ANYCOMM, "check", "--backend", ",".join(backends), "--json", file]
    subset = ["-k", "move.values.*", "-k", "out.alias.all_reduce", "--array", "numpy"]
    with launched.commands([[*line, *check, *subset] for line in lines]) as job:
        assert not any(job.wait(300)), job.output()
    results = json.loads(file.read_text())["results"]
    assert {result["backend"] for result in results if result["status"] == "passed"} == {*backends}
    assert not [result for result in results if result["status"] == "failed"]
