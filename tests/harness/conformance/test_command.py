"""The options of `anycomm check`, and the files it writes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ranks

SHM = ("--backend", "shm", "--array", "numpy")


def test_an_exact_id_selects_one_case_and_a_text_selects_many(check):
    run = check(*SHM, "-k", "uneven.all_gather_v.lengths", "-k", "exact", "-k", "basics.b*")
    assert run.status == 0, run.output
    floats = ("float16", "bfloat16", "float32", "float64")
    assert [result["case"] for result in run.results("passed")] == [
        "basics.barrier",
        *(f"reduce.exact.{dtype}" for dtype in floats),
        "uneven.all_gather_v.lengths",
    ]
    assert (run.document["format"], run.document["version"]) == ("anycomm-check", 1)
    assert run.document["settings"]["ranks"] == 2
    assert run.document["complete"] is True


def test_a_run_that_is_killed_leaves_its_results_and_no_pass(tmp_path):
    file, junit = tmp_path / "results.json", tmp_path / "junit.xml"
    argv = [sys.executable, "-m", "anycomm", "check", "--json", file, "--junit", junit]
    argv += ["--plugin", "broken_backends", "--backend", "hangs,sound", "--array", "numpy"]
    argv += ["-k", "move.values.gather", "-k", "move.values.scatter"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    with ranks.sandbox({"PYTHONPATH": path}) as env, subprocess.Popen(argv, env=env) as process:
        try:
            deadline = time.monotonic() + 100
            while not file.exists() or json.loads(file.read_text())["results"][0]["rerun"]:
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.005)
        finally:
            process.kill()
    document = json.loads(file.read_text())
    assert document["complete"] is False
    assert [(row["status"], row["message"]) for row in document["results"]] == [
        ("passed", ""),
        ("failed", "not finished: the run was cut short"),
        *[("skipped", "not run: the run was cut short")] * 2,
    ]
    assert document["results"][1]["rerun"].endswith("-k move.values.scatter")
    assert ElementTree.parse(junit).getroot().get("failures") == "1"


def test_a_file_that_cannot_be_replaced_is_written_once(check):
    run = check(*SHM, "-k", "basics.attributes", "--json", "/dev/stdout")
    assert run.output.count('"format": "anycomm-check"') == 1
    assert '"complete": true' in run.output


def test_new_ranks_go_on_after_a_case_that_kills_one(check):
    cases = ("-k", "basics.attributes", "-k", "failure.killed_in_call")
    run = check("--backend", "shm,mpi", "--array", "numpy", *cases)
    assert [row["status"] for row in run.results()] == [*["passed"] * 3, "skipped"], run.output


def test_list_runs_nothing_and_leaves_the_huge_cases_out(check):
    plain, huge = check("--list"), check("--list", "--huge", "-k", "huge")
    assert (plain.status, plain.results()) == (0, [])
    assert "basics.barrier " in plain.output and "No rank leaves" in plain.output
    assert "huge." not in plain.output and "huge.object.array" in huge.output


def test_junit_holds_passes_failures_and_skips(check, tmp_path):
    file = tmp_path / "junit.xml"
    run = check(
        *("--plugin", "broken_backends", "--backend", "swaps-ranks", "--array", "numpy"),
        *("-k", "move.values", "--skip", "*.scatter=no <scatter> yet", "--junit", file),
    )
    assert run.status == 1
    (suite,) = ElementTree.parse(file).getroot()
    counts = [suite.get(name) for name in ("name", "tests", "failures", "skipped")]
    assert counts == ["swaps-ranks", "6", "1", "1"]
    assert "rerun: anycomm check" in suite.find("*[@name='move.values.gather']/failure").text
    assert suite.find("*[@name='move.values.scatter']/skipped").get("message") == "no <scatter> yet"
    assert "1 skipped: no <scatter> yet" in run.output


@pytest.mark.parametrize("mpirun", [None, 2])
def test_a_run_in_which_nothing_passed_fails(check, mpirun):
    run = check(*SHM, "--skip", "*=not today", mpirun=mpirun)
    assert run.status == 1
    assert "nothing passed" in run.output


def test_the_seed_changes_the_data(check):
    broken = ("--plugin", "broken_backends", "--backend", "swaps-ranks", "-k", "move.values.gather")
    first, second = (check(*broken, "--seed", seed).results("failed")[0] for seed in (0, 7))
    assert first["message"] != second["message"]
    assert "--seed 7" in second["rerun"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backend", "nope"], "no backend named 'nope'"),
        (["-k", "nope"], "matches no case"),
        (["-k", "huge.object"], "add --huge"),
        ([*SHM, "-k", "capture"], "add --device"),
        (["--skip", "move"], "a skip needs a reason"),
        (["--skip", "nope=why"], "matches no case"),
        (["--array", "nope"], "--array takes numpy"),
        (["--plugin", "nope"], "No module named 'nope'"),
        (["--timeout", "0"], "--timeout takes"),
        (["-n", "0"], "at least 1"),
        (["--junit", "/no/such/folder/f.xml"], "can't write"),
        ([*SHM, "--device", "nope:0"], "nope"),
    ],
)
def test_bad_usage_gets_one_line(check, arguments, words):
    run = check(*arguments)
    assert run.status == 2, run.output
    assert words in run.output and len(run.output.splitlines()) == 1
