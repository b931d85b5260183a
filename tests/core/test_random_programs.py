"""Seeded random programs against a NumPy model, also with the core built under sanitizers."""

import os
import shutil
import sys

import pytest

import ranks
from core.programs import run_programs

ROOT = ranks.TESTS.parent


@pytest.mark.parametrize(
    ("backend", "size", "check"),
    [
        ("shm", 1, None),
        ("shm", 2, None),
        ("shm", 3, None),
        ("shm", 3, False),
        ("mpi", 2, None),
        ("mpi", 3, False),
        ("torch-gloo", 2, None),
        ("paddle-gloo", 2, None),
    ],
)
def test_random_programs_give_what_the_model_does(backend, size, check):
    seeds = range(100 * size, 100 * size + (12 if "gloo" in backend else 40))
    assert min(ranks.values(run_programs, size, backend, check, seeds, deadline=200)) > 500


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The environment of a copy of the packages, compiled with the sanitizers."""
    tree = tmp_path_factory.mktemp("sanitized")
    for name in ("src", "plugins", "include"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    # With no free lists, and Python's own allocator off, the sanitizer sees every object freed.
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -DCYTHON_USE_FREELISTS=0"
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    built = ranks.command(build, env={"CFLAGS": flags, "LDFLAGS": flags}, cwd=tree, deadline=900)
    assert built.returncode == 0, built.stderr
    libraries = [
        ranks.command(["cc", f"-print-file-name={name}"]).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    packages = [tree / "src", tree / "plugins/shm", tree / "plugins/mpi", ranks.TESTS]
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": os.pathsep.join(map(str, packages)),
    }


def run_sanitized(backend, check, seeds):
    from anycomm._core import request

    with open(request.__file__, "rb") as module:
        code = module.read()
    assert b"__asan_report" in code and b"__ubsan_handle" in code
    return run_programs(backend, check, seeds)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("backend", "size", "check"),
    [("shm", 2, None), ("shm", 4, None), ("shm", 3, False), ("mpi", 3, None)],
)
def test_random_programs_under_sanitizers(sanitized, backend, size, check):
    arguments = run_sanitized, size, backend, check, range(150)
    assert min(ranks.values(*arguments, env=sanitized, deadline=500)) > 5000


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_failures_under_sanitizers(sanitized):
    from runtime.test_caught import SIZE, run_all

    for results in ranks.values(run_all, SIZE, "shm", env=sanitized, deadline=500):
        assert results["lengths"]["error"] == "MismatchError"
