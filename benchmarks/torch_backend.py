"""torch.distributed on the "anycomm" backend against Gloo, on two ranks of this host.

    python benchmarks/torch_backend.py [--only all_reduce,ddp_step] [--bytes 8,1024] [--rounds 11]

Each backend has two processes of its own, so that Gloo's never load anycomm. A round times one
block of calls on each, in rotating order. A block's time is the slower rank's, and the speed-up is
the median of the rounds' ratios, with its 95% interval. The first results must agree. A training
step also runs on torch's "fake" backend, which moves nothing: the rest of its time is
communication. It exits with 1 if a target is missed.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
from importlib.metadata import version
from multiprocessing.connection import wait
from typing import Any

from anycomm.harness.statistics import median, paired_ratio

SIZED = """
all_reduce all_reduce_async all_reduce_future all_reduce_bitwise all_reduce_transposed
all_reduce_sparse all_reduce_coalesced all_reduce_functional broadcast reduce all_gather
all_gather_single all_gather_object gather scatter reduce_scatter reduce_scatter_single all_to_all
all_to_all_single all_to_all_uneven round_trip round_trip_tagged round_trip_any_source
batch_isend_irecv
""".split()  # noqa: SIM905
STEPS = ["ddp_step", "fsdp2_step", "tensor_parallel_step"]
NAMES = [*SIZED, "barrier", "monitored_barrier", "new_group", *STEPS]
TARGETS = {("all_reduce", 8): 100}
"""Any other row's is 1."""
LINE = "{:24}{:>10}{:>13}{:>12}{:>10}{:>18}  {}".format


def be_a_rank(*arguments: Any) -> None:
    from _torch_backend.rank import serve

    serve(*arguments)


class Job:
    def __init__(self, backend: str, folder: str) -> None:
        context, self._pipes, self._ranks = multiprocessing.get_context("spawn"), [], []
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = theirs, backend, f"{folder}/{backend}", rank
            self._ranks.append(context.Process(target=be_a_rank, args=arguments, daemon=True))
            self._ranks[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def ask(self, request: object) -> list[float]:
        for pipe in self._pipes:
            pipe.send(request)
        answers = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            for pipe in wait(waiting):  # so that either rank's death is an EOFError
                answers[pipe] = pipe.recv()
        return [answers[pipe] for pipe in self._pipes]

    def block(self, count: int) -> float:
        """The seconds that a call takes on the slower rank."""
        return max(self.ask(count))

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for rank in self._ranks:
            rank.join()


def measure(jobs: list[Job], rounds: int, seconds: float) -> list[list[float]]:
    for job in jobs:
        job.block(2)  # warms up; DDP rebuilds its buckets in the second step
    counts = [3] * len(jobs)
    for _ in range(2):  # a short block is mostly the ranks' waking up
        counts = [
            max(1, round(seconds / job.block(n))) for job, n in zip(jobs, counts, strict=True)
        ]
    times: list[list[float]] = [[] for _ in jobs]
    for index in range(rounds):
        for turn in range(len(jobs)):
            side = (index + turn) % len(jobs)
            times[side].append(jobs[side].block(counts[side]))
    return times


def row(jobs: list[Job], name: str, nbytes: int, options: argparse.Namespace) -> bool:
    """Print it. Returns whether it meets its target."""
    ours, gloo, *_ = [job.ask((name, nbytes)) for job in jobs]
    if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, gloo, strict=True)):
        raise AssertionError(f"{name} of {nbytes} B gave {ours} on anycomm and {gloo} on Gloo")
    ours, gloo, *fake = measure(jobs, options.rounds, options.seconds)
    ratio, target, notes = paired_ratio(gloo, ours), TARGETS.get((name, nbytes), 1), []
    if fake:
        shares = [1 - paired_ratio(fake[0], times).value for times in (ours, gloo)]
        notes.append("communication is {:.0%} of it, and {:.0%} on Gloo".format(*shares))
    if ratio.value < target:
        notes.append(f"MISSED {target}x")
    interval = "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else "too few"
    figures = f"{median(ours) * 1e6:.1f}", f"{median(gloo) * 1e6:.1f}", f"{ratio.value:.2f}x"
    print(LINE(name, nbytes or "", *figures, interval, "; ".join(notes)), flush=True)
    return ratio.value >= target


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", type=lambda text: text.split(","), default=NAMES)
    parser.add_argument(
        "--bytes",
        type=lambda text: [int(size) for size in text.split(",")],
        default=[8 << 3 * step for step in range(8)],
        help="of a rank's largest tensor, or list of them",
    )
    parser.add_argument("--rounds", type=int, default=11, help="sets of blocks in each row")
    parser.add_argument("--seconds", type=float, default=0.05, help="the length of a block")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.seconds < 3600:
        parser.error("--rounds must be at least 1, and --seconds between 0 and 3600")
    if unknown := set(options.only) - set(NAMES):
        parser.error(f"--only takes {', '.join(NAMES)}; got {', '.join(sorted(unknown))}")
    if any(size < 8 or size & (size - 1) for size in options.bytes):
        parser.error("--bytes takes powers of two, from 8")
    return options


def main() -> int:
    options, met = parse(), True
    print(f"torch {version('torch')}, 2 ranks, {options.rounds} rounds")
    print(LINE("", "bytes", "anycomm, us", "Gloo, us", "speed-up", "95% interval", ""))
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(backend, folder) for backend in ("anycomm", "gloo", "fake")]
        for name in options.only:
            for nbytes in options.bytes if name in SIZED else [0]:
                met &= row(jobs if name in STEPS else jobs[:2], name, nbytes, options)
        for job in jobs:
            job.close()
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
