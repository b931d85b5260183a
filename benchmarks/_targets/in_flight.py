"""What the ranks run to time a work among many in flight, against one among few."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import anycomm
from anycomm.harness.bench._rounds import Effort, interleave
from anycomm.harness.bench._timing import Probe

OPS = ("all_reduce", "irecv_first", "isend_first")
NBYTES = 8


class Burst:
    """Rank 0 posts a group of works before rank 1 posts any, so that all are in flight at once."""

    def __init__(self, comm: Any, control: Any, op: str, total: int) -> None:
        self._control, self._signal = control, np.zeros(1)
        values = np.arange(1, total + 1, dtype=np.int64)[:, None]
        self._post: Callable[[np.ndarray], Any]
        if op == "all_reduce":
            self._post = lambda x: comm.all_reduce(x, async_op=True)
            self._given, self._wanted = values * (comm.rank + 1), values * 3
        elif (comm.rank == 0) == (op == "isend_first"):
            self._post = lambda x: comm.isend(x, 1 - comm.rank)
            self._given, self._wanted = values, values
        else:
            self._post = lambda x: comm.irecv(x, 1 - comm.rank)
            self._given, self._wanted = -values, values
        self._table = self._given.copy()
        self._arrays = list(self._table)

    def probe(self, in_flight: int) -> Probe:
        """Uses every array, whatever the size of the groups."""
        control, post, total = self._control, self._post, len(self._arrays)
        groups = [self._arrays[at : at + in_flight] for at in range(0, total, in_flight)]

        def run() -> None:
            for group in groups:
                if control.rank == 1:
                    control.recv(self._signal, 0)
                works = [post(x) for x in group]
                if control.rank == 0:
                    control.send(self._signal, 1)
                for work in works:
                    work.wait()

        def reset() -> None:
            self._table[:] = self._given
            control.barrier()

        return Probe(run, reset, total)

    def is_right(self, probe: Probe) -> bool:
        probe.before()
        probe.call()
        return np.array_equal(self._table, self._wanted)


def compare(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    few, many = job["works"]
    effort = Effort(0, job["rounds"], iters=job["rounds"], warmup=1)
    with anycomm.init("shm") as control, anycomm.init(job["backend"]) as comm:
        for op, nbytes in job["points"]:
            burst = Burst(comm, control, op, many)
            probes = [burst.probe(many), burst.probe(few)]
            among_many, among_few = interleave(control, probes, effort)
            if not all(burst.is_right(probe) for probe in probes):
                raise RuntimeError(f"{op} gave a wrong result with many works in flight")
            found = {"op": op, "bytes": nbytes, "peer": f"{few} in flight"}
            yield found | {"ours": among_many.rounds_us, "variants": {"": among_few.rounds_us}}
