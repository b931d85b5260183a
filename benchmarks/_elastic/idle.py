"""`rebuild` with nothing to do, against `barrier`, in alternating rounds."""

import time

import anycomm
from anycomm.harness.statistics import median, paired_ratio

MOST_BARRIERS = 5
ROUND_SECONDS = 0.05


def timed(comm, call, repeats):
    comm.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    return comm.all_reduce((time.perf_counter() - began) / repeats, "max")


def measure(comm, rounds):
    calls = comm.rebuild, comm.barrier, lambda: comm.rebuild(min_size=comm.size, timeout=30.0)
    repeats = [int(ROUND_SECONDS / timed(comm, call, 200)) + 1 for call in calls]
    times = [], [], []
    for turn in range(rounds):
        for side in sorted(range(len(calls)), reverse=turn % 2):
            times[side].append(timed(comm, calls[side], repeats[side]))
    assert comm.rebuild() is comm
    return times


def run(backend, ranks, rounds):
    print("| nothing to do | `barrier()` | `rebuild()` | in barriers | with arguments |")
    print("| --- " * 5 + "|")
    met = True
    for size, check in dict.fromkeys([(ranks, None), (2, None), (ranks, False)]):
        plain, barrier, full = anycomm.spawn(measure, size, [rounds], backend=backend, check=check)[
            0
        ]
        cells = [f"{median(times) * 1e6:.1f} µs" for times in (barrier, plain)]
        for times in (plain, full):
            ratio = paired_ratio(times, barrier)
            interval = " [{:.1f}, {:.1f}]".format(*ratio.interval) if ratio.interval else ""
            cells.append(f"{ratio.value:.1f}{interval}")
            met &= ratio.value <= MOST_BARRIERS
        name = f"{size} ranks on {backend}" + ", `check=False`" * (check is False)
        print(f"| {name} | {' | '.join(cells)} |")
    return met
