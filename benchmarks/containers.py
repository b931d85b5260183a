"""Calls on containers, and the waits for whoever comes first, on two ranks of this host.

    python benchmarks/containers.py [--only small,model,gloo,forms,first,jax] [--rounds 21]

anycomm and its peer take turns on the same arrays, and both results are validated. A speed-up is
the median of the rounds' ratios, with its 95% interval. It exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from typing import Any

import numpy as np

from anycomm._launch import spawn

GROUPS = ("small", "model", "gloo", "forms", "first", "jax")
LINE = "{:48}{:32}{:>12}{:>12}{:>10}{:>18}  {}".format


def measure(control: Any, row: Any, options: argparse.Namespace) -> tuple[str, bool]:
    """The row's line, and whether it meets its targets."""
    from _containers.rows import extra_mib

    from anycomm.harness.bench._rounds import Effort, interleave
    from anycomm.harness.bench._timing import Probe
    from anycomm.harness.statistics import paired_ratio

    notes, met, actions = [], True, [row.ours, *row.theirs]
    if row.most_mib:  # at the first call, before any bucket is kept
        extra = float(control.all_reduce(np.array(extra_mib(row.ours)), "max"))
        met = extra < row.most_mib
        notes.append(f"{extra:.1f} MiB extra, of {row.most_mib:g}")
    if not all(map(row.check, actions)):
        raise AssertionError(f"{row.name} or {row.peer} gave a wrong result")
    probes = [Probe(action, control.barrier) for action in actions]
    ours, *ways = interleave(control, probes, Effort(options.seconds, options.rounds))
    theirs = min(ways, key=lambda timing: timing.time_us)
    ratio = paired_ratio(theirs.rounds_us, ours.rounds_us)
    if row.target:
        met &= ratio.value >= row.target
        notes.insert(0, f"target {row.target:.3g}x")
    interval = "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else "too few"
    times = f"{ours.time_us:.1f}", f"{theirs.time_us:.1f}", f"{ratio.value:.2f}x", interval
    return LINE(row.name, row.peer, *times, "; ".join(notes + ["MISSED"] * (not met))), met


def be_a_rank(options: argparse.Namespace) -> int:
    import torch
    import torch.distributed as dist
    from _containers import rows
    from _targets.paired import bind

    import anycomm

    torch.set_num_threads(1)  # as torchrun does
    comms = {name: anycomm.init(name) for name in ("shm", "mpi", "torch-gloo")}
    control, cores, all_met = anycomm.init("shm"), os.sched_getaffinity(0), True
    dist.init_process_group("gloo", f"file://{options.store}", rank=control.rank, world_size=2)
    if control.rank == 0:
        print(LINE("", "against", "anycomm, us", "peer, us", "speed-up", "95% interval", ""))
    for group in options.only:
        os.sched_setaffinity(0, cores)
        if group != "gloo":  # whose threads need both cores
            bind(control.rank, control.size)
        for row in rows.GROUPS[group](comms):
            line, met = measure(control, row, options)
            all_met &= met
            if control.rank == 0:
                print(line.rstrip(), flush=True)
    dist.destroy_process_group()
    for comm in (*comms.values(), control):
        comm.close()
    return int(not all_met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", type=lambda text: text.split(","), default=GROUPS)
    parser.add_argument("--rounds", type=int, default=21, help="pairs of blocks in each row")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side of a row")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not set(options.only) <= set(GROUPS):
        parser.error(f"--only takes some of {','.join(GROUPS)}")
    if options.rounds < 1 or not 0 < options.seconds < 3600:
        parser.error("--rounds must be at least 1, and --seconds between 0 and 3600")
    if options.store:
        return be_a_rank(options)
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, *sys.argv, "--store", f"{folder}/store"]
        return spawn.run(argv, 2, mpi=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


if __name__ == "__main__":
    sys.exit(main())
