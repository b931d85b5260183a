"""Checks the benchmark's own clockwork. Run it on a quiet machine:

    mpirun -n 2 python benchmarks/calibrate.py

The `mpi` baseline's ping-pong must agree with `python -m mpi4py.bench pingpong`, whose function is
called here in turns with ours, and a backend measured against itself must be a tie.
Exit status: 0 if both hold, else 1.
"""

import sys
from typing import Any
from unittest import mock

import numpy as np

import anycomm
from anycomm.harness import bench
from anycomm.harness.bench._evaluate import ranking
from anycomm.harness.bench._sizes import size_text
from anycomm.harness.statistics import median, paired_ratio

SIZES = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20)
TURNS = 9
TIES_NEEDED = 0.9  # a 95% interval is meant to miss now and then


def agrees_with_mpi4py(comm: Any, say: Any) -> bool:
    from mpi4py import MPI
    from mpi4py.bench import pingpong

    say("ping-pong, us   baseline   mpi4py.bench (its deviation)   paired ratio")
    verdicts = []
    for size in SIZES:
        ours, theirs, deviations = [], [], []
        for _ in range(TURNS):
            run = bench(comm, op="pingpong", dtype="uint8", sizes=size, baseline=True, time=0.02)
            library = run.results[0].baseline
            assert library and library.time_us, "the mpi backend gave no baseline"
            ours.append(library.time_us)
            limits = ["-m", str(size), "-n", str(size), "--loop", "2000", "--loop-large", "200"]
            # It sends memory that was never written, all of which is the kernel's one zero page.
            with mock.patch("numpy.empty", lambda count, dtype: np.zeros(count, dtype) + 1):
                rows = pingpong(MPI.COMM_WORLD, limits, False)
            ((_, mean, deviation),) = comm.broadcast_object(rows)
            theirs.append(mean * 1e6)
            deviations.append(deviation * 1e6)
        ratio, noise = paired_ratio(ours, theirs), median(deviations)
        # Theirs is a mean and ours a median, and those may differ by up to one deviation.
        verdicts.append(ratio.tie or abs(ratio.value - 1) * median(theirs) <= noise)
        verdict = "agrees" if verdicts[-1] else "DIFFERS"
        low, high = ratio.interval or (0, 0)
        say(
            f"{size_text(size):>13} {median(ours):10.2f} {median(theirs):14.2f} ({noise:12.2f})"
            f"   {ratio.value:.2f} [{low:.2f}, {high:.2f}]  {verdict}"
        )
    return all(verdicts)


def ties_with_itself(backend: str, say: Any) -> bool:
    results = bench([backend, backend], op="all_gather,all_reduce,pingpong", sizes=SIZES).results
    points = list(zip(results[::2], results[1::2], strict=True))
    decided = [(rivals[0], margin) for rivals in points if (margin := ranking(rivals).margin)]
    say(f"\n{backend} against itself: {len(points) - len(decided)} ties in {len(points)} points")
    for result, margin in decided:
        say(f"  {result.op} {size_text(result.bytes)}: {margin:.3f}x apart")
    return len(decided) <= (1 - TIES_NEEDED) * len(points)


def main() -> int:
    with anycomm.init("mpi") as comm:
        if comm.size != 2:
            sys.exit("this needs two ranks: mpirun -n 2 python benchmarks/calibrate.py")
        say = print if comm.rank == 0 else lambda *_: None
        held = [agrees_with_mpi4py(comm, say), *(ties_with_itself(b, say) for b in ("shm", "mpi"))]
        sys.stdout.flush()
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
