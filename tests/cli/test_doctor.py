import json
import os
import socket
import sys

import pytest

import launched
import ranks
from anycomm._launch.detect import ALONE
from anycomm.harness.doctor_probes import probe

DOCTOR = ["-m", "anycomm", "doctor"]


def test_a_healthy_job(tmp_path):
    file = tmp_path / "doctor.json"
    line = [sys.executable, *DOCTOR, "-n", 2, "--backend", "shm,mpi", "--json", file]
    done = ranks.command(line, env={"ANYCOMM_TOKEN": "sesame"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("The job is healthy.") == 1
    assert "sesame" not in done.stdout + file.read_text()
    report = json.loads(file.read_text())
    assert [(b["backend"], b["status"]) for b in report["backends"]] == [
        ("shm", "passed"),
        ("mpi", "passed"),
    ]
    assert [(r["rank"], r["devices"]) for r in report["ranks"]] == [(0, ["cpu"]), (1, ["cpu"])]


def test_differences_and_a_taken_port_are_marked(tmp_path):
    record = tmp_path / "numpy-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        lines = [launched.python(RANK=rank, **job) for rank in range(2)]
        path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
        lines.append(launched.python(RANK=2, PYTHONPATH=path, **job))
        with launched.commands([[*line, *DOCTOR, "--backend", "shm"] for line in lines]) as done:
            assert done.wait() == [0, 0, 0], done.output()
            output = done.output()
    assert "* numpy 1.0" in output
    assert "(versions, rank 2): numpy is 1.0, but" in output
    assert f"(port, rank 0): port {port} is taken" in output


@pytest.mark.parametrize("rank", [0, 1])
def test_whichever_rank_is_there_names_the_other(rank):
    job = {"RANK": str(rank), "WORLD_SIZE": "2", "ANYCOMM_JOB": str(launched.free_port())}
    done = ranks.command([sys.executable, *DOCTOR, "--timeout", 0.3], env=job)
    assert done.returncode == 1
    assert ("rank 1 of 2 did not", "did not find rank 0")[rank] in done.stdout + done.stderr


def test_half_set_variables_are_a_launcher_fault():
    done = ranks.command([sys.executable, *DOCTOR], env={"RANK": "0"})
    assert done.returncode == 1
    assert "fault (launcher): WORLD_SIZE is not set" in done.stderr


def test_one_rank_is_told_that_nothing_was_tested():
    done = ranks.command([sys.executable, *DOCTOR, "--backend", "shm"], env={"SLURM_NTASKS": "8"})
    assert done.returncode == 0
    assert "no connections to test" in done.stdout
    assert "start it with srun" in done.stdout


@pytest.mark.parametrize(
    ("value", "several_hosts", "expected"),
    [("lo", False, []), ("lo", True, [True]), ("absent0", False, [False])],
)
def test_interface_faults(monkeypatch, value, several_hosts, expected):
    monkeypatch.setenv("ANYCOMM_IFNAME", value)
    found = probe(ALONE, several_hosts)
    assert [finding.fatal for finding in found if "ANYCOMM_IFNAME" in finding.cause] == expected


def test_shared_memory_that_cannot_be_had_is_a_fault():
    limited = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", sys.executable, "-B"]
    done = ranks.command([*limited, *DOCTOR, "--backend", "shm"])
    assert done.returncode == 1, done.stderr
    assert "fault (shared memory, rank 0)" in done.stdout
