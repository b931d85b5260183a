import os
import shutil
import sys
from pathlib import Path

import pytest

import ranks


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Installs project folders with pip into a folder of their own, and gives that environment."""

    def install(*projects):
        root = tmp_path_factory.mktemp("installed")
        # Building writes into the project, so it is given a copy.
        copies = [shutil.copytree(path, root / f"source{i}") for i, path in enumerate(projects)]
        flags = ["--no-deps", "--no-build-isolation", "--no-index", "--target", root / "site"]
        done = ranks.command([sys.executable, "-m", "pip", "install", *flags, *copies])
        assert done.returncode == 0, done.stdout + done.stderr
        return {
            "PYTHONPATH": os.pathsep.join([str(root / "site"), str(Path(ranks.__file__).parent)])
        }

    return install
