"""The ZeroMQ example, installed from its folder as a third party's plugin would be."""

import ast
import json
import sys
from pathlib import Path

import pytest

import ranks

EXAMPLE = Path(__file__).parents[2] / "plugins" / "example"
ANYCOMM = (sys.executable, "-m", "anycomm")


@pytest.fixture(scope="module")
def env(install):
    return install(EXAMPLE)


def succeeds(argv, env):
    done = ranks.command(argv, env=env, deadline=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("n", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("launcher", ["self", pytest.param("mpirun", marks=pytest.mark.slow)])
def test_it_conforms(env, tmp_path, launcher, n):
    check = [*ANYCOMM, "check", "--backend", "zmq", "--array", "numpy", "--json", tmp_path / "out"]
    succeeds([*check, "-n", n] if launcher == "self" else [*ranks.mpirun(n), *check], env)
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert sum(result["status"] == "passed" for result in results) > 150
    skips = {result["message"] for result in results if result["status"] == "skipped"}
    killed = {"a launcher ends the job when a rank is killed"} if launcher == "mpirun" else set()
    assert skips <= {"needs 3 ranks", "needs two array frameworks", *killed}


def test_it_is_listed_once_installed(env):
    def listed(env):
        rows = json.loads(succeeds([*ANYCOMM, "backends", "--json"], env))
        return [row["name"] for row in rows if row["available"]]

    assert "zmq" in listed(env)


def test_it_is_benchmarked(env, tmp_path):
    options = ["--backend", "zmq", "--op", "all_reduce", "-e", "16", "--json", tmp_path / "out"]
    assert "zmq" in succeeds([*ANYCOMM, "bench", "-n", 2, *options], env)
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert {(result["backend"], result["path"]) for result in results} == {("zmq", "generic")}


def test_the_doctor_sees_it(env):
    assert "zmq" in succeeds([*ANYCOMM, "doctor", "-n", 2, "--backend", "zmq"], env)


def test_it_imports_only_the_plugin_api_and_defines_no_collective():
    nodes = [
        node
        for file in (EXAMPLE / "anycomm_zmq").glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert {name for name in modules if name.split(".")[0] == "anycomm"} == {"anycomm.plugin"}
    assert "supports" not in {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
