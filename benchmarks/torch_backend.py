"""torch.distributed on the "anycomm" backend against Gloo, on two ranks of this host.

    python benchmarks/torch_backend.py [--rounds 21] [--seconds 0.1]

Each round times one block of calls on each backend, in alternating order. A block's time is the
slower rank's, and the speed-up is the median of the rounds' ratios, with its 95% interval.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from anycomm._launch import spawn
from anycomm.harness.statistics import median, paired_ratio

RANKS = 2
Call = Callable[[], object]


def all_reduce(nbytes: int, group: Any) -> Call:
    import torch
    import torch.distributed as dist

    x = torch.ones(nbytes // 4)
    dist.all_reduce(x, group=group)
    if not (x == RANKS).all():
        raise AssertionError(f"all_reduce is wrong on {dist.get_backend(group)}")
    return partial(dist.all_reduce, x.zero_(), group=group)


def ddp_step(group: Any) -> Call:
    """A step of SGD on a perceptron with 8 MiB of weights, and 32 samples a rank."""
    import torch
    from torch import nn

    layers = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


CASES: list[tuple[str, Callable[[Any], Call], str]] = [
    ("all_reduce, 8 B", partial(all_reduce, 8), "20x"),
    ("all_reduce, 16 MiB", partial(all_reduce, 16 << 20), "2x"),
    ("DDP step", ddp_step, "none"),
]


def block(call: Call, count: int) -> float:
    """The seconds that a call takes on the slower rank."""
    import torch
    import torch.distributed as dist

    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    elapsed = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / count


def measure(calls: list[Call], rounds: int, seconds: float) -> list[list[float]]:
    for call in calls:
        block(call, 3)  # warms up; DDP rebuilds its buckets in the second step
    counts = [max(1, round(seconds / block(call, 5))) for call in calls]
    times: list[list[float]] = [[], []]
    for index in range(rounds):
        for side in (index % 2, 1 - index % 2):
            times[side].append(block(calls[side], counts[side]))
    return times


def be_a_rank(options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    import anycomm_torch

    torch.set_num_threads(1)  # as torchrun does
    anycomm_torch.register()
    rank = int(os.environ["RANK"])
    dist.init_process_group("anycomm", f"file://{options.store}", rank=rank, world_size=RANKS)
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    row = "{:20}{:>14}{:>14}{:>10}{:>18}{:>8}".format
    lines = [row("", "anycomm, us", "Gloo, us", "speed-up", "95% interval", "target")]
    for name, make, target in CASES:
        ours, gloo = measure([make(group) for group in groups], options.rounds, options.seconds)
        ratio = paired_ratio(gloo, ours)
        interval = "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else "too few"
        figures = f"{median(ours) * 1e6:.1f}", f"{median(gloo) * 1e6:.1f}", f"{ratio.value:.2f}x"
        lines.append(row(name, *figures, interval, target))
    dist.destroy_process_group()
    if rank == 0:
        print(
            f"torch {torch.__version__}, {RANKS} ranks, {options.rounds} rounds", *lines, sep="\n"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=21, help="pairs of blocks in each row")
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a block")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.seconds < 3600:
        parser.error("--rounds must be at least 1, and --seconds between 0 and 3600")
    if options.store:
        be_a_rank(options)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, *sys.argv, "--store", f"{folder}/store"]
        return spawn.run(argv, RANKS, mpi=False, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


if __name__ == "__main__":
    sys.exit(main())
