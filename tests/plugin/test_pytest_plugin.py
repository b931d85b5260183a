"""The pytest plugin, driven by a real pytest in a project of its own."""

import os
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ranks

CONFTEST = """
import os
import pytest

def pytest_addoption(parser):
    parser.addoption("--flavour")

@pytest.fixture(scope="module")
def model(request):
    with open("setups", "a") as file:
        print(os.environ.get("RANK", "mpi or parent"), file=file)
    return request.config.getoption("flavour")
"""

TESTS = """
import ctypes
import os
import time

import numpy as np
import pytest

shm = pytest.mark.anycomm(backends="shm")

def test_everywhere(comm):
    assert comm.all_gather_object(comm.rank) == list(range(comm.size))

@shm
@pytest.mark.anycomm(ranks=3)
@pytest.mark.parametrize("n", [1, 5])
def test_fixtures(comm, n, model, tmp_path):
    assert model == "mint" and comm.size == 3
    assert len(set(comm.all_gather_object((os.getpid(), tmp_path)))) == 3
    assert comm.all_reduce(np.full(1, n))[0] == 3 * n

def test_plain():
    assert "RANK" not in os.environ

@shm
def test_skips(comm):
    pytest.skip("not on this machine")

@shm
@pytest.mark.xfail(strict=True, raises=KeyError, reason="known")
def test_expected(comm):
    if comm.rank == 1:
        raise KeyError
    comm.barrier()

@shm
def test_fails_on_rank_1(comm):
    print("hello from", comm.rank)
    mine = comm.rank
    assert mine == 0
    comm.barrier()

@shm
def test_crashes(comm):
    if comm.rank == 1:
        ctypes.string_at(8)

@pytest.mark.anycomm(backends="shm", deadline=4)
def test_hangs(comm):
    if comm.rank == 1:
        time.sleep(600)

@pytest.mark.anycomm(backends="nope")
def test_unavailable(comm):
    pass

class TestInClass:
    @shm
    def test_afterwards(self, comm):
        comm.barrier()
"""


def run_pytest(folder, files, *arguments):
    """The process, and each test's outcome and text."""
    for name, text in files.items():
        (folder / name).write_text(textwrap.dedent(text))
    argv = [sys.executable, "-m", "pytest", "--junitxml=out.xml", "--strict-markers", *arguments]
    backends = Path(__file__).parents[1] / "harness" / "conformance"
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(backends), os.getenv("PYTHONPATH")]))}
    done = ranks.command(argv, env=env, cwd=folder, deadline=400)
    outcomes = {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
        found = [(child.tag, f"{child.get('message')}\n{child.text}") for child in case]
        outcomes[case.get("name")] = found[0] if found else ("passed", "")
    return done, outcomes


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    ini = "[pytest]\nanycomm_backends = shm, mpi\nanycomm_ranks = 7\n"
    files = {"conftest.py": CONFTEST, "test_it.py": TESTS, "pytest.ini": ini}
    return folder, *run_pytest(folder, files, "--flavour=mint", "--anycomm-ranks=2")


def test_each_test_has_the_right_outcome(project):
    _, done, outcomes = project
    assert {name: outcome for name, (outcome, _) in outcomes.items()} == {
        "test_everywhere[shm-n2]": "passed",
        "test_everywhere[mpi-n2]": "passed",
        "test_fixtures[shm-n3-1]": "passed",
        "test_fixtures[shm-n3-5]": "passed",
        "test_plain": "passed",
        "test_skips[shm-n2]": "skipped",
        "test_expected[shm-n2]": "skipped",
        "test_fails_on_rank_1[shm-n2]": "failure",
        "test_crashes[shm-n2]": "failure",
        "test_hangs[shm-n2]": "failure",
        "test_unavailable[nope-n2]": "failure",
        "test_afterwards[shm-n2]": "passed",
    }, done.stdout
    assert done.returncode == 1 and "1 xfailed" in done.stdout


def test_a_failure_shows_that_ranks_traceback_and_output(project):
    _, done, outcomes = project
    text = outcomes["test_fails_on_rank_1[shm-n2]"][1]
    assert "on rank 1 of 2" in text and "assert 1 == 0" in text and "test_it.py:" in text
    assert "on rank 0 of 2" not in text
    assert "hello from 1" in done.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_crashes[shm-n2]", "crashed: rank 1 died"),
        ("test_crashes[shm-n2]", "in test_crashes"),
        ("test_hangs[shm-n2]", "rank 1 in the test"),
        ("test_unavailable[nope-n2]", "no backend named 'nope'"),
        ("test_skips[shm-n2]", "not on this machine"),
    ],
)
def test_the_cause_is_given(project, name, words):
    assert words in project[2][name][1]


def test_a_module_fixture_is_set_up_once_on_each_rank_and_never_in_the_parent(project):
    assert sorted((project[0] / "setups").read_text().split()) == ["0", "1", "2"]


def test_the_default_is_every_available_backend(tmp_path):
    done = run_pytest(tmp_path, {"test_it.py": "def test_it(comm): pass"}, "--co", "-q")[0]
    assert all(f"test_it[{backend}-n2]" in done.stdout for backend in ranks.CPU_BACKENDS)


def test_the_suite_runs_from_one_line(tmp_path):
    tests = """
        from anycomm.pytest_plugin import conformance_tests

        options = dict(ranks=2, arrays=["numpy"], plugins=["broken_backends"])
        test_broken = conformance_tests("swaps-ranks", skip={"*.scatter": "later"}, **options)
        test_idle = conformance_tests("sound", skip={"*": "later"}, **options)
    """
    _, outcomes = run_pytest(tmp_path, {"test_it.py": tests}, "-k", "move.values or n2-close")
    assert outcomes["test_broken[n2-move.values.all_gather]"][0] == "passed"
    assert outcomes["test_broken[n2-move.values.scatter]"][0] == "skipped"
    assert outcomes["test_broken[n2-close]"][0] == "passed"
    assert "rerun: anycomm check" in outcomes["test_broken[n2-move.values.gather]"][1]
    assert "nothing passed" in outcomes["test_idle[n2-close]"][1]


def test_it_is_inert_in_a_project_that_does_not_use_it(tmp_path):
    tests = """
        import sys
        import pytest

        @pytest.fixture
        def comm():
            return "the project's own"

        def test_it(comm):
            assert comm == "the project's own"
            heavy = {"anycomm._runtime", "anycomm.harness", "torch", "paddle", "rich"}
            assert not heavy & set(sys.modules)
    """
    done, outcomes = run_pytest(tmp_path, {"test_it.py": tests})
    assert outcomes == {"test_it": ("passed", "")}, done.stdout
