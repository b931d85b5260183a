import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ranks
from anycomm._launch import spawn

RUN = [sys.executable, "-m", "anycomm", "run"]
# A rank that is hard to end, with a child of its own.
STUBBORN = """
import os, signal, subprocess, time
child = subprocess.Popen(["sleep", "300"])
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.write(1, b"up\\n")
time.sleep(300)
"""


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.mark.parametrize("mpi", [False, True])
def test_ranks_learn_their_place_and_not_an_outer_jobs(mpi, tmp_path):
    code = (
        "import json, os; from anycomm._launch.detect import detect; launch = detect()\n"
        f"json.dump([*launch, os.environ['EXTRA']], open(f'{tmp_path}/{{launch.rank}}', 'w'))"
    )
    outer = {"TORCHELASTIC_RUN_ID": "x", "RANK": "7", "WORLD_SIZE": "9", "EXTRA": "kept"}
    job = spawn.start([sys.executable, "-c", code], 3, mpi=mpi, env=outer)
    assert job.wait(60) == 0
    seen = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(3)]
    for rank, (launcher, *place, address, name, extra) in enumerate(seen):
        assert launcher in (("openmpi", "mpich") if mpi else ("anycomm",))
        assert place == [rank, 3, rank, 3]
        assert (address[0], name, extra) == ("127.0.0.1", seen[0][-2], "kept")


def test_the_others_get_time_to_report_and_are_then_ended(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(spawn, "GRACE", 2.0)
    script = f"case $RANK in 0) sleep 0.3; touch {tmp_path}/told;; 1) exit 3;; 2) sleep 300;; esac"
    with ranks.sandbox() as env:
        assert spawn.run(["sh", "-c", script], 3, mpi=False, env=env) == 3
    assert (tmp_path / "told").exists()
    assert "rank 1 exited with status 3; ended rank 2" in capfd.readouterr().err


def test_a_death_by_signal_is_reported(capfd):
    assert spawn.run(["sh", "-c", "[ $RANK = 0 ] || kill -9 $$"], 2, mpi=False) == 137
    assert "rank 1 died of signal 9" in capfd.readouterr().err


def test_wait_has_a_deadline_and_kill_ends_the_job():
    with ranks.sandbox() as env:
        job = spawn.start(["sleep", "300"], 2, mpi=False, env=env)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.05)
        assert job.poll() is None
        job.kill()
        job.kill()
        assert job.poll() == 128 + signal.SIGTERM


def test_a_program_that_cannot_start_leaves_nothing():
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(FileNotFoundError):
        spawn.start(["/no/such/program"], 2, mpi=False)
    assert len(os.listdir("/proc/self/fd")) == before


def test_mpirun_is_found_beside_python(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert os.path.dirname(spawn.find_mpirun()) == os.path.dirname(sys.executable)


@pytest.mark.parametrize(
    ("backend", "number"),
    [("shm", signal.SIGKILL), ("mpi", signal.SIGKILL), ("shm", signal.SIGINT)],
)
def test_ranks_and_their_children_die_with_the_launcher(backend, number):
    argv = ["env", "--default-signal", *RUN, "-n", "2", "--backend", backend, *python(STUBBORN)]
    with (
        ranks.sandbox() as env,
        subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job,
    ):
        assert [job.stdout.readline().strip() for _ in range(2)] == [b"up"] * 2
        job.send_signal(number)
        if number == signal.SIGINT:
            assert [job.stdout.readline().strip() for _ in range(2)] == [b"interrupted"] * 2
            job.send_signal(number)
        assert job.wait(30) == (130 if number == signal.SIGINT else -number)
        limit = time.monotonic() + 20
        while ranks.tagged(env["ANYCOMM_TEST_TAG"]) and time.monotonic() < limit:
            time.sleep(0.1)


def test_ctrl_z_stops_the_ranks_until_the_launcher_goes_on():
    def becomes(pid, stopped):
        limit = time.monotonic() + 20
        while ("State:\tT" in Path(f"/proc/{pid}/status").read_text()) != stopped:
            assert time.monotonic() < limit
            time.sleep(0.02)

    argv = ["env", "--default-signal", *RUN, "-n", "1", "sh", "-c", "sleep 0.5; echo $$; read x"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ranks.sandbox() as env, subprocess.Popen(argv, env=env, **pipes) as job:
        rank = int(job.stdout.readline())
        job.send_signal(signal.SIGTSTP)
        try:
            becomes(job.pid, stopped=True)
            becomes(rank, stopped=True)
        finally:
            job.send_signal(signal.SIGCONT)
        job.communicate(b"rank 0 has the input\n", timeout=30)
        assert job.returncode == 0
