"""Starts the ranks for a measurement, and reads what they found."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from anycomm._launch import spawn
from anycomm.harness.statistics import Ratio, median, median_interval, paired_ratio

SCRIPT = Path(__file__).absolute().parent.parent / "targets.py"
_FRAMEWORKS = ("torch", "paddle", "cupy", "mpi4py")
_START_UP = """
import sys, time
start = time.perf_counter()
{}
taken = time.perf_counter() - start
sys.stdout.write(" ".join([str(taken * 1e6), *(n for n in {} if n in sys.modules)]) + "\\n")
"""


class JobError(Exception):
    pass


class MissingPeerError(JobError):
    """An optional peer is not installed."""


class Comparison(NamedTuple):
    """anycomm and a peer at one point: the microseconds of each round."""

    op: str
    nbytes: int
    peer: str
    ours: list[float]
    variants: dict[str, list[float]]
    """The peer's ways to make the call."""
    form: Sequence[str] = ()
    """How anycomm is called, for a point of the whole set."""

    @property
    def variant(self) -> str:
        """The peer's fastest."""
        return min(
            self.variants, key=lambda name: paired_ratio(self.variants[name], self.ours).value
        )

    @property
    def theirs(self) -> list[float]:
        return self.variants[self.variant]

    @property
    def speedup(self) -> Ratio:
        return paired_ratio(self.theirs, self.ours)

    @property
    def slowdown(self) -> Ratio:
        return paired_ratio(self.ours, self.theirs)

    def excess(self, unit_us: float = 1) -> Ratio:
        """anycomm's time less the peer's."""
        more = [(a - b) / unit_us for a, b in zip(self.ours, self.theirs, strict=True)]
        return Ratio(median(more), median_interval(more))

    @classmethod
    def of(cls, found: dict[str, Any]) -> "Comparison":
        fields = (found[key] for key in ("op", "bytes", "peer", "ours", "variants"))
        return cls(*fields, found.get("form", ()))


@dataclass(frozen=True)
class Bench:
    """How to measure, as the command line asks."""

    mpich_python: Path | None
    effort: float
    bind: bool
    ops: list[str] | None
    sizes: list[int] | None
    largest: int
    forms: list[str] | None
    works: list[int]
    against: Path | None
    against_rows: list[str]

    def run(
        self,
        program: str,
        backend: str,
        points: Sequence[tuple[Any, ...]],
        *,
        python: Path | None = None,
        ranks: int = 2,
        **more: Any,
    ) -> list[dict[str, Any]]:
        """Each point starts with an operation and a size."""
        points = [
            point
            for point in points
            if point[0] in (self.ops or [point[0]]) and point[1] in (self.sizes or [point[1]])
        ]
        if not points:
            return []
        mpi = backend == "mpi" or more.get("peer") == "mpi4py"
        # Gloo has threads of its own, and its launchers leave ranks unbound.
        bind = self.bind and ranks == 2 and "gloo" not in backend
        cores = sorted(os.sched_getaffinity(0))[:2] if ranks > 2 else None
        env = {"OMPI_MCA_mpi_yield_when_idle": "1"} if cores else {}
        env |= more.pop("env", {})
        with tempfile.TemporaryDirectory() as folder:
            job = {"program": program, "backend": backend, "points": points, "folder": folder}
            job |= {"bind": bind, "cores": cores, **more}
            job_file = Path(folder, "job.json")
            job_file.write_text(json.dumps(job))
            launcher = ["-m", "anycomm", "run", "-n", str(ranks), *["--backend", "mpi"] * mpi]
            done = subprocess.run(
                [python or sys.executable, *launcher, SCRIPT, "--as-rank", job_file],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            if done.returncode:
                raise JobError(f"the ranks on {backend} failed:\n{done.stdout[-4000:]}")
            found: list[dict[str, Any]] = json.loads(Path(folder, "found.json").read_text())
        return found

    def compare(
        self,
        backend: str,
        peer: str,
        points: Sequence[tuple[Any, ...]],
        program: str = "paired",
        **more: Any,
    ) -> list[Comparison]:
        slow = "gloo" in backend or more.get("ranks", 2) > 2  # and noisy
        batch = (4 if "gloo" in backend else 32) * min(1, 4 * self.effort)
        job = {"peer": peer, "array": "numpy", "dtype": "float32", "batch": int(batch)}
        job |= {"seconds": (0.5 if slow else 0.03) * self.effort, "rounds": self.rounds}
        return [Comparison.of(found) for found in self.run(program, backend, points, **job | more)]

    @property
    def filtered(self) -> bool:
        return bool(self.ops or self.sizes)

    @property
    def rounds(self) -> int:
        return max(6, round(15 * self.effort**0.5))

    def start_up(self, ranks: int) -> tuple[Comparison, set[str]]:
        """Fresh processes by turns, and the frameworks that anycomm's imported."""
        for package in ("anycomm", *(point.module for point in entry_points(group="anycomm"))):
            # As pip does when it installs; a checkout may have no bytecode.
            compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
        statements = ("import anycomm; comm = anycomm.init('shm')", "import numpy")
        times: tuple[list[float], list[float]] = ([], [])
        imported = set()
        for _ in range(1 + self.rounds):  # the first fills the file cache
            for statement, taken in zip(statements, times, strict=True):
                argv = [sys.executable, "-c", _START_UP.format(statement, _FRAMEWORKS)]
                with tempfile.TemporaryFile("a+") as log:
                    if spawn.start(argv, ranks, mpi=False, stdout=log).wait():
                        raise JobError(f"`{statement}` failed")
                    log.seek(0)
                    lines = [line.split() for line in log]
                taken.append(max(float(words[0]) for words in lines))
                imported |= {name for words in lines for name in words[1:]}
        label = f"{ranks} rank{'s' * (ranks > 1)}"
        return Comparison(label, 0, "import numpy", times[0][1:], {"": times[1][1:]}), imported
