"""Other people's programs, on Gloo and then under `--replace-gloo`."""

import json
from pathlib import Path

import numpy as np
import pytest

import ranks
from plugins.torch.distributed_job import ENV

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2000)]

HERE = Path(__file__).parent


def on_gloo_and_anycomm(folder, n, script, arguments):
    """Each run's folder, for which `arguments` gives the script's."""
    folders = folder / "gloo", folder / "anycomm"
    for own, flags in zip(folders, ([], ["--replace-gloo"]), strict=True):
        own.mkdir()
        line = ["anycomm", "run", "-n", n, *flags, HERE / script, *arguments(own)]
        env = {**ENV, **ranks.temporary_files_in(own), "HF_HUB_OFFLINE": "1"}
        result = ranks.command(line, env=env, deadline=900, cwd=own)
        assert result.returncode == 0, result.stderr[-5000:]
        assert ("replacing torch's" in result.stderr) == bool(flags)
    return folders


@pytest.mark.parametrize(("size", "pattern", "least"), [(3, "*", 85), (8, "*_group*", 40)])
def test_every_case_of_torchs_suite_that_passes_on_gloo(tmp_path, size, pattern, least):
    """It skips those on subgroups with fewer than 8 ranks."""
    folders = on_gloo_and_anycomm(
        tmp_path, 1, "torch_suite.py", lambda own: [size, own / "outcomes", pattern]
    )
    gloo, ours = (json.loads((folder / "outcomes").read_text()) for folder in folders)
    passed = [name for name, outcome in gloo.items() if outcome == "passed"]
    print(f"{len(passed)} of {len(gloo)} cases pass on Gloo")
    assert len(passed) >= least
    assert {name: ours[name] for name in passed if ours[name] != "passed"} == {}


@pytest.mark.parametrize("library", ["lightning", "accelerate", "transformers"])
def test_a_trainer_reaches_gloos_weights(tmp_path, library):
    folders = on_gloo_and_anycomm(tmp_path, 2, "trainer_jobs.py", lambda own: [library, own])
    for rank in range(2):
        with (
            np.load(folders[0] / f"{rank}.npz") as gloo,
            np.load(folders[1] / f"{rank}.npz") as ours,
        ):
            assert (gloo["kind"], ours["kind"]) == ("ProcessGroup", "AnycommGroup")
            for name in ("weights", "figures"):
                np.testing.assert_allclose(ours[name], gloo[name], rtol=1e-5, atol=1e-6)
