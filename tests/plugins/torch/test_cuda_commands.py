"""`anycomm check` and `anycomm bench` on torch's CUDA build."""

import json

import pytest

import ranks
from standin import cuda_torch

pytestmark = pytest.mark.slow


def results(tmp_path, *words):
    file = tmp_path / "results.json"
    line = [cuda_torch.PYTHON, "-m", "anycomm", *words, "--json", file]
    line += ["--backend", "torch-nccl", "--device", "cuda"]
    run = ranks.command(line, env=cuda_torch.env(kernels=True), deadline=500)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "stand-in:" not in run.stderr
    return json.loads(file.read_text())["results"]


@pytest.mark.parametrize("n", [2, 3])
def test_conformance(tmp_path, n):
    found = results(tmp_path, "check", "-n", n)
    passed = {row["case"] for row in found if row["status"] == "passed"}
    assert len(passed) > 0.85 * len(found)
    assert {"device.stream.torch", "strided.framework.torch"} <= passed
    assert {"connect.several", "rebuild.newcomer", "rebuild.killed"} <= passed


def test_bench(tmp_path):
    quick = ["--sizes", "1K", "--iters", "2", "--warmup", "1", "--rounds", "1", "--window", "2"]
    found = results(tmp_path, "bench", "-n", 2, "--op", "all", "--baseline", *quick)
    compared = [row for row in found if row["baseline"]]
    assert {"all_reduce", "all_to_all", "pingpong"} <= {row["op"] for row in compared}
    assert not any(row["wrong"] for row in found)
    assert not any(row["baseline"]["wrong"] for row in compared)
