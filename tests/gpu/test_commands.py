"""`anycomm check`, `anycomm bench` and scripts/test-gpu, unchanged, on the stand-in."""

import json
import sys

import pytest

import ranks
import standin

ON_GPU = ["--backend", "cupy-nccl", "--device", "cuda", "--array", "cupy"]


def results(tmp_path, *words, **options):
    file = tmp_path / "results.json"
    line = [sys.executable, "-m", "anycomm", *words, *ON_GPU, "--json", file]
    run = ranks.command(line, env=standin.env(**options), deadline=400)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "stand-in:" not in run.stderr
    return json.loads(file.read_text())["results"]


@pytest.mark.parametrize("n", [2, 3])
def test_conformance(tmp_path, n):
    found = results(tmp_path, "check", "-n", n, "--skip", f"strided.*={standin.NO_KERNEL}")
    skipped = [row for row in found if row["status"] != "passed"]
    assert len(skipped) < len(found) / 4
    for row in found:
        if row["case"].startswith("strided."):
            assert (row["status"], row["message"]) == ("skipped", standin.NO_KERNEL)


def test_strided_cases_with_imitated_kernels(tmp_path):
    found = results(tmp_path, "check", "-n", 2, "-k", "strided.*", kernels=True)
    assert all(row["status"] == "passed" or "only NumPy" in row["message"] for row in found)
    assert "strided.framework.cupy" in [row["case"] for row in found]


def test_bench(tmp_path):
    quick = ["--sizes", "1K", "--iters", "2", "--warmup", "1", "--rounds", "1", "--window", "2"]
    found = results(tmp_path, "bench", "-n", 2, "--op", "all", "--baseline", *quick)
    assert {"all_reduce", "all_to_all", "pingpong"} <= {row["op"] for row in found}
    assert not any(row["wrong"] for row in found)


def script(tmp_path, *words, env):
    line = [sys.executable, ranks.TESTS.parent / "scripts/test-gpu", "--out", tmp_path, *words]
    return ranks.command(line, env=env, deadline=900)


def test_the_script_stops_without_a_gpu(tmp_path):
    run = script(tmp_path, env=standin.env(0))
    assert run.returncode == 2
    assert "finds no GPU" in run.stderr


@pytest.mark.slow
def test_the_script_shares_one_gpu(tmp_path):
    words = ["--installed", "--backend", "cupy-nccl", "-k", "basics"]
    run = script(tmp_path, *words, env=standin.env(1))
    assert run.returncode == 0, run.stdout + run.stderr
    assert "passed  check cupy-nccl, 3 ranks sharing GPUs" in run.stdout
    assert json.loads((tmp_path / "bench-cupy-nccl-2.json").read_text())["results"]
