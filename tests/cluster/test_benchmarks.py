"""`anycomm bench` and benchmarks/cluster.py between hosts. No test here judges a time."""

import json
import sys

import pytest

import anycomm
import launched
import ranks
from hosts import cluster

BENCHMARKS = ranks.TESTS.parent / "benchmarks"


@pytest.fixture
def hosts():
    with cluster() as made:
        yield made


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mpi", "torch-gloo"])
@pytest.mark.parametrize("switch", ["1", "0"])
def test_bench_shows_and_records_the_levels(hosts, backend, switch):
    file = hosts.folder / "bench.json"
    bench = ["-m", "anycomm", "bench", "--backend", backend, "--op", "all_reduce,all_gather"]
    bench += ["--sizes", "3M", "--iters", 2, "--baseline", "--json", file]
    lines = [[*line, *bench] for line in hosts.job(backend, [0, 0, 1])]
    with launched.commands(lines, {"ANYCOMM_TWO_LEVEL": switch}) as job:
        assert not any(job.wait()), job.output()
        assert f"on 2 hosts with ANYCOMM_TWO_LEVEL={switch}" in job.output()
        assert ("two-level" in job.output()) == (switch == "1")
    run = json.loads(file.read_text())
    assert run["environment"]["variables"]["ANYCOMM_TWO_LEVEL"] == switch
    assert [result["path"] == "two-level" for result in run["results"]] == [switch == "1"] * 2
    assert all(result["wrong"] == 0 and result["baseline"]["time_us"] for result in run["results"])


def run_cluster(folder, *words):
    file = folder / "lines.json"
    argv = [sys.executable, BENCHMARKS / "cluster.py", "--link", "1gbit", "--json", file, *words]
    done = ranks.command(argv, deadline=400)
    lines = json.loads(file.read_text())["lines"]
    missed = any(line["verdict"].startswith("MISSED") for line in lines)
    assert done.returncode == int(missed), done.stdout + done.stderr
    return lines


@pytest.mark.slow
@pytest.mark.usefixtures("hosts")
def test_the_timed_rows_run(tmp_path):
    words = ["--op", "broadcast", "--sizes", "1K", "--effort", "0.1"]
    lines = run_cluster(tmp_path, "--only", "mpi,torch-gloo,levels", *words)
    assert {line["row"] for line in lines if line["comparison"]} == {"mpi", "torch-gloo", "levels"}


@pytest.mark.slow
@pytest.mark.usefixtures("hosts")
def test_no_call_sends_less_than_the_least_possible_or_much_more(tmp_path):
    lines = run_cluster(tmp_path, "--only", "bytes", "--backend", "mpi")
    assert [1 <= line["figure"]["value"] <= 1.15 for line in lines] == [True] * 9, lines


class Idle:
    """A communicator whose calls move nothing, and give each rank its own input."""

    def __init__(self, size):
        self.size = size

    def __getattr__(self, name):
        return lambda x, out=None: [x] * self.size if name.startswith("all_gather") else x


def validate_cases(folder):
    sys.path.insert(0, folder)
    from _cluster.rows import LEAST
    from _targets.paired import case_of

    verdicts = {}
    with anycomm.init("shm") as comm:
        for op in LEAST:
            case = case_of(comm, op, 100, {"array": "numpy", "dtype": "float32"})
            found = [case.is_right(case.calls(each)) for each in (comm, Idle(comm.size))]
            verdicts[op] = [all(side) for side in zip(*comm.all_gather_object(found), strict=True)]
    return verdicts


def test_the_cases_tell_a_right_result_from_a_wrong_one():
    verdicts, _, _ = ranks.values(validate_cases, 3, str(BENCHMARKS))
    assert list(verdicts.values()) == [[True, False]] * 8, verdicts
