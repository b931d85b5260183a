"""`anycomm run --restarts`."""

import signal
import subprocess
import sys
import textwrap

import pytest

import apart
import ranks

HEAD = """
import os, signal, subprocess, sys, time
import anycomm
from apart import await_mark, die, is_marked, mark
from launched import attempt

RANK = int(os.environ["RANK"])
FIRST = not is_marked(f"started{RANK}")
mark(f"started{RANK}")

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def command(folder, code, n, restarts):
    (folder / "job.py").write_text(HEAD + textwrap.dedent(code))
    words = ["run", "-n", n, "--restarts", restarts, folder / "job.py"]
    return [sys.executable, "-m", "anycomm", *map(str, words)]


@pytest.fixture
def run(tmp_path):
    def run(code, n, restarts):
        result = ranks.command(
            command(tmp_path, code, n, restarts), env={"ANYCOMM_TEST_FOLDER": str(tmp_path)}
        )
        print(result.stderr)
        return result.returncode, sorted(result.stdout.splitlines()), result.stderr

    return run


@pytest.mark.parametrize("death", ["die()", "raise KeyError"])
def test_a_replacement_joins_as_a_newcomer_with_its_local_rank(run, death):
    code = f"""
    comm = anycomm.init(timeout=60)
    if FIRST:
        if RANK == 0:
            subprocess.Popen(["sleep", "1000"])
            {death}
        comm = comm.rebuild(min_size=3)
    say(RANK, comm.rank, comm.local_rank, comm.previous_ranks)
    """
    status, lines, errors = run(code, 3, 1)
    assert (status, lines) == (0, [f"{r} {(r + 2) % 3} {r} (1, 2, None)" for r in range(3)])
    assert "anycomm: rank 0 " in errors and "starting it again (1 of 1)" in errors


def test_with_no_restarts_the_job_shrinks_and_cannot_wait_for_more(run):
    code = """
    comm = anycomm.init(timeout=60)
    if RANK == 1:
        die()
    error = attempt(comm.rebuild, min_size=3, timeout=0.2)
    say(error[0], comm.rebuild().previous_ranks)
    """
    status, lines, errors = run(code, 3, 0)
    assert (status, lines) == (0, ["CommTimeoutError (0, 2)"] * 2)
    assert "rank 1 died of signal 9 (Killed); the job goes on without it" in errors


@pytest.mark.slow
def test_a_wait_for_ranks_that_will_never_come_ends_by_itself(run):
    code = """
    comm = anycomm.init(timeout=float("inf"))
    die() if RANK == 1 else say(attempt(comm.rebuild, min_size=2)[2])
    """
    assert run(code, 2, 0)[1][0].endswith("min_size asks for, and no more can join")


@pytest.mark.parametrize(("restarts", "size"), [(0, 2), (1, 3)])
def test_a_rank_dies_before_init(run, restarts, size):
    code = """
    if FIRST and RANK == 0:
        die()
    with anycomm.init(timeout=60) as comm:
        say(comm.previous_ranks)
    with anycomm.init(timeout=60) as comm:  # and the next one needs no more than that
        comm.barrier()
    """
    assert run(code, 3, restarts)[:2] == (0, [str(tuple(range(size)))] * size)


def test_a_job_that_ends_first_does_not_wait_for_its_replacement(run):
    code = """
    comm = anycomm.init(timeout=60)
    die() if RANK == 1 else time.sleep(1)
    say("done")
    """
    assert run(code, 2, 5)[:2] == (0, ["done"])


@pytest.mark.parametrize("restarts", [0, 1, 5])
def test_a_program_that_does_not_rebuild_fails_and_is_not_run_again(run, restarts):
    code = """
    comm = anycomm.init(timeout=60)
    say("in")
    comm.barrier()
    time.sleep(0.1)
    die() if RANK == 1 else comm.barrier()
    """
    status, lines, errors = run(code, 2, restarts)
    assert status and lines == ["in"] * 2 and "PeerLostError" in errors


def test_a_failure_in_the_last_group_is_the_jobs(run):
    assert run("anycomm.init().close()\nsys.exit(3 * RANK)", 2, 0)[0] == 3


def test_restarts_are_counted(run):
    assert run("say('up')\nsys.exit(4)", 2, 3)[:2] == (4, ["up"] * 5)


def test_a_second_communicator_and_a_nested_job_are_ordinary(run):
    code = """
    with anycomm.init(timeout=60) as first, anycomm.init(timeout=60) as second:
        say(second.size, RANK or anycomm.spawn(lambda comm: comm.size, 3))
    """
    assert run(code, 2, 0)[:2] == (0, ["2 1", "2 [3, 3, 3]"])


def test_ctrl_c_starts_nothing_again(tmp_path):
    code = "comm = anycomm.init()\ncomm.barrier()\nmark('running')\ntime.sleep(1000)"
    argv = ["env", "--default-signal=INT", *command(tmp_path, code, 2, 9)]
    with ranks.sandbox({"ANYCOMM_TEST_FOLDER": str(tmp_path)}) as environ:
        job = subprocess.Popen(argv, env=environ, stderr=subprocess.PIPE, text=True)
        apart.await_mark("running", tmp_path)
        job.send_signal(signal.SIGINT)
        assert "again" not in job.communicate(timeout=60)[1] and job.returncode == 130


@pytest.mark.parametrize(
    ("words", "reason"),
    [(["--restarts", "-1"], "at least 0"), (["--restarts", "1", "--backend", "mpi"], "launcher")],
)
def test_a_bad_option_is_refused(words, reason):
    result = ranks.command([sys.executable, "-m", "anycomm", "run", "-n", "2", *words, "true"])
    assert result.returncode == 2 and reason in result.stderr
