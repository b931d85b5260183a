import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ranks
from anycomm._cli import main
from anycomm.harness.results import Run
from harness.bench import fakes

BENCH = [sys.executable, "-m", "anycomm", "bench"]
QUICK = ["--iters", "6", "--warmup", "1"]


def test_it_starts_ranks_compares_and_saves(tmp_path):
    files = ["--json", tmp_path / "a.json", "--csv", tmp_path / "a.csv"]
    line = [*BENCH, "-n", 2, "--backend", "shm,mpi", "--op", "all_gather,pingpong", "-e", "32"]
    done = ranks.command([*line, *QUICK, *files], env={"ANYCOMM_TOKEN": "hunter2-hunter2-hunter2"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("all_gather, float32, 2 ranks") == 1
    assert "fastest" in done.stdout and "\x1b" not in done.stdout + done.stderr
    run = Run.load(tmp_path / "a.json")
    assert run.stopped is None and len(run.results) == 2 * 2 * 3
    assert all(len(result.samples_us) == 6 and result.wrong == 0 for result in run.results)
    assert "mpi4py" in run.environment["versions"]
    assert "hunter2" not in (tmp_path / "a.json").read_text()
    with open(tmp_path / "a.csv", newline="") as file:
        assert [float(row["time_us"]) for row in csv.DictReader(file)] == [
            result.time_us for result in run.results
        ]


def test_under_mpirun_a_pipe_gets_plain_text_and_the_gate_sets_the_status():
    line = [*BENCH, "--backend", "mpi", "--sizes", "1K", "--format", "nccl-tests", *QUICK]
    done = ranks.command([*ranks.mpirun(2), *line, "--min-busbw", "1e6"])
    assert done.returncode == 1 and "under the required 1e+06" in done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        ["1024", "128", "float", "none", "-1"],
        ["1024", "256", "float", "sum", "-1"],
    ]
    assert "\x1b" not in done.stdout


def with_fakes(*words):
    fakes.install()
    sys.argv = ["anycomm", "bench", *map(str, words)]
    main()


def test_corrupt_data_makes_it_exit_1():
    first, _ = ranks.run(with_fakes, 2, "--backend", "corrupting,shm", "--sizes", "8,16K", *QUICK)
    assert first.status == 1
    assert (
        "corrupting/numpy: all_gather, float32, 2 ranks: 1 wrong elements at 16 KiB" in first.output
    )
    assert "anycomm: shm" not in first.output


def test_a_failure_keeps_the_earlier_results(tmp_path):
    words = ["--backend", "failing", "--sizes", "8,16,16K", "--json", tmp_path / "a.json", *QUICK]
    first, second = ranks.run(with_fakes, 2, *words)
    assert first.status == second.status == 1
    run = Run.load(tmp_path / "a.json")
    assert [result.bytes for result in run.results] == [8, 16]
    assert "the cable fell out" in run.stopped and "16 B" in first.output


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_ctrl_c_keeps_the_earlier_results(backend, tmp_path):
    file = tmp_path / "a.json"
    line = [*BENCH, "-n", "2", "--backend", backend, "--op", "all", "--dtype", "all", "-e", "1K"]
    with ranks.sandbox() as env:
        process = subprocess.Popen(
            [*line, "--json", file],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        limit = time.monotonic() + 100
        while not file.exists() and process.poll() is None and time.monotonic() < limit:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in output, output
    run = Run.load(file)
    assert run.results and run.stopped


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--op allgather", "did you mean all_gather"),
        ("--bw-unit MBps", "GBps or Gbps"),
        ("--json /no/such/folder/a.json", "there is no folder"),
        ("--backend nonesuch", "no backend named"),
        ("--backend shm --op barrier --min-busbw 1", "no bandwidth"),
        ("--backend shm --op reduce --root 2 -n 2", "from 0 to 1"),
    ],
)
def test_bad_usage_is_one_line(words, message):
    done = ranks.command([*BENCH, *words.split()])
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and len(done.stderr.splitlines()) == 1, done.stderr


def test_a_terminal_gets_a_progress_bar():
    master, terminal = os.openpty()
    line = [*BENCH, "--backend", "shm", "--op", "all_gather", "--sizes", "8,16", *QUICK]
    with ranks.sandbox({"TERM": "xterm", "TTY_COMPATIBLE": "1"}) as env:
        subprocess.run(line, env=env, stdout=terminal, timeout=100, check=True)
    shown = os.read(master, 1 << 16).decode()
    os.close(master), os.close(terminal)
    assert "measuring" in shown and "1/2" in shown


def test_the_targets_script_measures_a_row(tmp_path):
    script = Path(__file__).parents[3] / "benchmarks" / "targets.py"
    words = ["--only", "shm,shm-openmpi", "--no-mpich", "--sizes", "1K", "--effort", "0.01"]
    done = ranks.command([sys.executable, script, *words, "--json", tmp_path / "t.json"])
    assert done.returncode in (0, 1), done.stdout + done.stderr
    lines = json.loads((tmp_path / "t.json").read_text())["lines"]
    assert [line["what"] for line in lines[:4]] == [
        *(f"{op} 1 KiB" for op in ("all_gather", "all_reduce", "pingpong")),
        "geometric mean of 3",
    ]
    assert all("partial" in line["verdict"] for line in lines if line["goal"])
