"""The command itself, `backends` and `run`."""

import json
import sys

import pytest

import anycomm
import ranks
from anycomm._cli.common import UsageError, choose_backends, relaunch

ANYCOMM = [sys.executable, "-m", "anycomm"]
SCRIPT = """
import os, sys, anycomm
with anycomm.init() as comm:
    seen = comm.all_gather_object(comm.rank)
    if comm.rank == 0:
        print(comm.backend, seen, sys.argv[1:])
"""


def test_version():
    done = ranks.command(["anycomm", "--version"])
    assert (done.returncode, done.stdout) == (0, f"anycomm {anycomm.__version__}\n")


def test_backends_gives_reasons_and_imports_no_framework():
    done = ranks.command([sys.executable, "-X", "importtime", *ANYCOMM[1:], "backends", "--json"])
    rows = {row["name"]: row for row in json.loads(done.stdout)}
    assert all(rows[name]["available"] for name in ranks.CPU_BACKENDS)
    assert all(row["available"] != bool(row["reason"]) for row in rows.values())
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "paddle", "cupy", "mpi4py.MPI"}
    table = ranks.command([*ANYCOMM, "backends"]).stdout
    assert all(name in table and (row["reason"] or "") in table for name, row in rows.items())


@pytest.mark.parametrize(
    ("flags", "env", "backend"),
    [([], {}, "shm"), ([], {"ANYCOMM_BACKEND": "mpi", "PATH": "/usr/bin:/bin"}, "mpi")],
)
def test_run_passes_the_scripts_own_flags_on(flags, env, backend, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    line = [*ANYCOMM, "run", "-n", 3, *flags, "script.py", "-n", 5, "--help"]
    done = ranks.command(line, env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == f"{backend} [0, 1, 2] ['-n', '5', '--help']"


def test_run_takes_a_module_and_gives_the_failing_status(tmp_path):
    (tmp_path / "job.py").write_text("import os; raise SystemExit(7 * int(os.environ['RANK']))")
    done = ranks.command([*ANYCOMM, "run", "-n", 2, "-m", "job"], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (7, "anycomm: rank 1 exited with status 7\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("frobnicate", "frobnicate"),
        ("run -n two x.py", "'-n'"),
        ("run -n 0 x.py", "-n must be at least 1"),
        ("run -n 2 absent.py", "there is no script or program 'absent.py'"),
        ("run -n 2 --backend nope x.py", "use one of"),
        ("doctor --json /no/such/folder/out.json", "--json can't write"),
    ],
)
def test_bad_usage_is_one_line(words, message):
    done = ranks.command([*ANYCOMM, *words.split()])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_under_a_launcher_only_rank_0_complains():
    done = ranks.command([*ranks.mpirun(3), *ANYCOMM, "doctor", "--backend", "nope"])
    assert done.returncode == 2
    assert done.stderr.count("no backend named 'nope'") == 1


def test_the_default_backends_suit_the_launcher(monkeypatch):
    def names():
        return [info.name for info in choose_backends(None, "cpu")]

    assert names()[:4] == list(ranks.CPU_BACKENDS)
    for name, value in {"RANK": 0, "WORLD_SIZE": 4, "ANYCOMM_ADDR": "head:1"}.items():
        monkeypatch.setenv(name, str(value))
    assert "shm" in names() and "mpi" not in names()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert "shm" not in names()
    assert [info.name for info in choose_backends("shm, mpi,shm", None)] == ["shm", "mpi"]
    assert relaunch(4, []) is None
    with pytest.raises(UsageError, match="the launcher started 4 ranks"):
        relaunch(2, [])
    with pytest.raises(UsageError, match="--device"):
        choose_backends(None, "GPU 0")


def test_a_rank_on_another_host_says_what_it_lacks():
    job = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    line = [*ANYCOMM, "doctor", "--backend", "nope"]
    done = ranks.command(line, env={**job, "ANYCOMM_ADDR": "head.invalid:1"})
    assert done.returncode == 2
    assert "rank 1: there is no backend named 'nope'" in done.stderr
