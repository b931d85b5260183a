"""Start-up and diagnosis with simulated ranks: python benchmarks/scale.py [--sizes 1024 4096].

Rank 0, the rendezvous and the hub are real. The two sizes take turns, a new job for each failure,
and a ratio is the median of the pairs' ratios. Exits 1 if an error names the wrong ranks or doesn't
fit a screen, or if start-up and a diagnosis together grow over 1.25 times as fast as the job.
"""

import argparse
import statistics
import sys
import time
from typing import NamedTuple

from _scale.failures import FAILURES
from _scale.job import SimulatedJob

SCREEN_ROWS, SCREEN_COLUMNS = 24, 100
MOST_GROWTH = 1.25  # five times the time for four times the ranks


class Run(NamedTuple):
    start_up: float
    diagnosis: float
    received: int
    """The bytes that a rank was sent during start-up."""
    text: str


def screen_rows(text):
    return sum(-(-len(line) // SCREEN_COLUMNS) or 1 for line in text.splitlines())


def run(size, failure):
    with SimulatedJob(size) as job:
        began = time.perf_counter()
        job.start()
        start_up, received = time.perf_counter() - began, job.received // len(job.ranks)
        time.sleep(0.2)  # for rank 0 to enter its barrier
        began = time.perf_counter()
        at_fault = failure(job)
        error = job.from_leader()
        diagnosis = time.perf_counter() - began
    text = f"anycomm.{error['error']}: {error['text']}"
    if set(error["ranks"]) != at_fault:
        raise SystemExit(f"with {size} ranks, the wrong ones are named:\n{text}")
    return Run(start_up, diagnosis, received, text)


def compare(pairs, seconds):
    """The table's cells for the two sizes, and their ratio."""
    small, large = (statistics.median(map(seconds, runs)) for runs in zip(*pairs, strict=True))
    ratio = statistics.median(seconds(b) / seconds(a) for a, b in pairs)
    return f"{small * 1e3:.0f} ms | {large * 1e3:.0f} ms | {ratio:.1f}x", ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1024, 4096], metavar="N")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--show", action="store_true", help="print the larger job's errors")
    options = parser.parse_args()
    small, large = options.sizes
    if not 16 <= small < large or options.rounds < 1:
        parser.error("give two rising sizes of at least 16, and at least one round")
    pairs = {name: [] for name in FAILURES}
    for turn in range(options.rounds):
        for name, failure in FAILURES.items():
            runs = {size: run(size, failure) for size in sorted(options.sizes, reverse=turn % 2)}
            pairs[name].append((runs[small], runs[large]))
    everything = [pair for some in pairs.values() for pair in some]
    print(f"| simulated ranks | {small:,} | {large:,} | ratio | with start-up | rows of text |")
    print("| --- " * 6 + "|")
    print(f"| start-up | {compare(everything, lambda run: run.start_up)[0]} | | |")
    met = True
    for name, some in pairs.items():
        alone, _ = compare(some, lambda run: run.diagnosis)
        _, ratio = compare(some, lambda run: run.start_up + run.diagnosis)
        rows = max(screen_rows(run.text) for pair in some for run in pair)
        met &= ratio <= MOST_GROWTH * large / small and rows <= SCREEN_ROWS
        print(f"| {name} | {alone} | {ratio:.1f}x | {rows} |")
    kibibytes = " and ".join(f"{run.received / 1024:.0f}" for run in everything[0])
    print(f"\nDuring start-up each rank was sent {kibibytes} KiB.")
    for name, some in pairs.items() if options.show else ():
        print(f"\n{name}:\n{some[0][1].text}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
