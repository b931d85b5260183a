"""The suite must catch each deliberately broken backend, and for the right reason."""

import runpy
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

CAUGHT_BY = runpy.run_path(str(Path(__file__).with_name("broken_backends.py")))["CAUGHT_BY"]
BROKEN = ("--plugin", "broken_backends", "--array", "numpy")
AROUND_SCATTER = ("-k", "move.values.gather", "-k", "move.values.scatter", "-k", "move.dtype.int8")


@pytest.fixture(scope="module")
def report(check):
    """The whole default suite, as far as each backend's first failure."""
    backends = ",".join(["sound", *CAUGHT_BY])
    return check("-n", "3", *BROKEN, "--backend", backends, "--max-failures", "1")


def failure_of(run, backend):
    (failure,) = run.results("failed", backend)
    return failure


@pytest.mark.slow
def test_the_backend_they_are_built_on_passes(report):
    assert len(report.results("passed", "sound")) > 150
    assert not report.results("failed", "sound")
    assert len(CAUGHT_BY) >= 20
    assert report.status == 1


@pytest.mark.parametrize("backend", CAUGHT_BY)
@pytest.mark.slow
def test_it_is_caught(report, backend):
    failure = failure_of(report, backend)
    assert fnmatchcase(failure["case"], CAUGHT_BY[backend]), failure
    assert "hung" not in failure["message"] and "crashed" not in failure["message"]


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("swaps-ranks", "rank 0: gather(int32[1], root=0, out=int32[3,1]) on numpy arrays"),
        ("corrupts-large", "at [0, 1048576], expected"),
        ("writes-past-end", "had memory outside it written, at offset 45"),
        ("writes-before-start", "had memory outside it written, at offset -1"),
        ("modifies-input", "the input was modified"),
        ("barrier-returns", "left it before this rank had called it"),
        ("ranks-round-differently", "rank 1: all_reduce(float32[40001]"),
        ("corrupts-subgroups", "of a subgroup of 2"),
        ("raises", "rank 1: all_to_all"),
        ("raises", "the link is down"),
        ("fails-to-close", "the device is busy"),
        ("fails-to-start", "no such device"),
    ],
)
@pytest.mark.slow
def test_the_report_says_what_went_wrong(report, backend, words):
    assert words in failure_of(report, backend)["message"]
    assert words in report.output


@pytest.mark.slow
def test_the_rerun_command_repeats_the_failure(check, report):
    failure = failure_of(report, "wrong-float16")
    assert f"rerun: {failure['rerun']}" in report.output
    again = check(*shlex.split(failure["rerun"])[2:])
    assert again.status == 1
    assert [result["message"] for result in again.results()] == [failure["message"]]


def test_a_few_are_caught_in_every_run(check):
    cases = ("-k", "move.values.gather", "-k", "reduce.dtype.float16")
    run = check("-n", "3", *BROKEN, "--backend", "sound,swaps-ranks,wrong-float16", *cases)
    assert run.status == 1 and len(run.results("passed", "sound")) == 2
    assert run.results("failed", "swaps-ranks")[0]["case"] == "move.values.gather"
    assert failure_of(run, "wrong-float16")["case"] == "reduce.dtype.float16"


def test_a_fault_at_odd_sizes_is_absent_at_even_ones(check):
    run = check("-n", "2", *BROKEN, "--backend", "corrupts-odd-worlds", "-k", "basics")
    assert run.status == 0, run.output


@pytest.mark.parametrize(
    ("backend", "timeout", "words"),
    [
        ("hangs", 4, ["hung: ", "rank 1 in scatter(int32[2,1]", "in fail"]),
        ("never-finishes", 4, ["CommTimeoutError"]),
        ("segfaults", 60, ["crashed: rank 1 died in scatter(", "SIGSEGV", "broken_backends.py"]),
        ("exits", 60, ["crashed: rank 1 died in scatter(", "exit status 255"]),
    ],
)
def test_the_run_goes_on_after_a_hang_or_a_crash(check, backend, timeout, words):
    cases = ("-k", "move.values.scatter", "-k", "reduce.dtype.int8")
    run = check(*BROKEN, "--backend", f"{backend},sound", "--timeout", timeout, *cases)
    assert [result["status"] for result in run.results()] == ["failed", *["passed"] * 3], run.output
    assert run.status == 1
    for text in words:
        assert text in failure_of(run, backend)["message"]


def test_a_backend_that_crashes_in_init_is_tried_once(check):
    run = check(*BROKEN, "--backend", "crashes-at-start", *AROUND_SCATTER)
    assert [result["status"] for result in run.results()] == ["failed", "skipped", "skipped"]
    assert "init failed in move.values.gather" in run.results()[1]["message"]


@pytest.mark.parametrize(("backend", "timeout"), [("hangs", 4), ("segfaults", 60)])
@pytest.mark.slow
def test_under_a_launcher_the_case_is_named_and_the_job_ends(check, backend, timeout):
    run = check(*BROKEN, "--backend", backend, "--timeout", timeout, *AROUND_SCATTER, mpirun=2)
    assert run.status != 0
    assert f"FAILED move.values.scatter on {backend}" in run.output
    assert [result["status"] for result in run.results()] == ["passed", "failed", "skipped"]
    assert run.results()[1]["rerun"].startswith("mpirun -n 2 anycomm check")
