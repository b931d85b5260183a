import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import ranks


@dataclass
class Run:
    status: int
    output: str
    document: dict

    def results(self, status=None, backend=None):
        return [
            result
            for result in self.document["results"]
            if status in (None, result["status"]) and backend in (None, result["backend"])
        ]


@pytest.fixture(scope="session")
def check():
    """Runs `anycomm check`, under mpirun if `mpirun` gives a number of ranks."""

    def run(*arguments, mpirun=None, path=Path(__file__).parent, deadline=500):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "results.json")
            launcher = ranks.mpirun(mpirun) if mpirun else []
            argv = [*launcher, sys.executable, "-m", "anycomm", "check", "--json", file, *arguments]
            env = {
                "PYTHONPATH": os.pathsep.join(filter(None, [str(path), os.getenv("PYTHONPATH")]))
            }
            done = ranks.command(argv, env=env, deadline=deadline)
            document = json.loads(file.read_text()) if file.exists() else {"results": []}
        return Run(done.returncode, done.stdout + done.stderr, document)

    return run
