"""Makes the hosts for a measurement, and runs a program's ranks on them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from _targets.jobs import JobError

import hosts
import launched
from _cluster.programs import be_a_rank

RATES = {"free": None, "1gbit": "1gbit"}
_DEADLINE = 3600


@dataclass(frozen=True)
class Network:
    link: str
    effort: float

    def run(
        self, program: str, backend: str, places: Sequence[int], points: Sequence[Any], **more: Any
    ) -> list[dict[str, Any]]:
        """`places` has each rank's host. `more` overrides the job's defaults."""
        if not points:
            return []
        core_each = len(places) <= len(os.sched_getaffinity(0))
        # Gloo has threads of its own, and its launchers leave ranks unbound.
        job = {"program": program, "backend": backend, "bind": core_each and backend == "mpi"}
        job |= {"points": points, "interface": hosts.CABLE, "array": "numpy", "dtype": "float32"}
        job |= {"batch": 8, "seconds": 0.1, "rounds": max(6, round(7 * self.effort**0.5)), **more}
        job["seconds"] *= self.effort
        env = {"PYTHONPATH": str(Path(__file__).absolute().parents[1])}
        try:
            with hosts.cluster(max(places) + 1) as made:
                for host in made if RATES[self.link] else ():
                    made.shape(host, RATES[self.link])
                lines = (
                    made.mpirun(places, not core_each) if backend == "mpi" else made.plain(places)
                )
                with launched.start(lines, be_a_rank, job, env=env) as started:
                    if any(started.wait(_DEADLINE)):
                        raise JobError(
                            f"the ranks on {backend} failed:\n{started.output()[-4000:]}"
                        )
                    return started.values()[0]
        except pytest.skip.Exception as refusal:
            raise JobError(refusal.msg) from None
