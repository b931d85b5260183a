"""A long run and many short, killed ones: python benchmarks/soak.py [--calls N] [--kills N].

Exits 1 on a wrong result, a hang, growth in memory or descriptors, or anything left behind.
"""

import argparse
import contextlib
import gc
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np

import anycomm
from anycomm._launch import spawn

RANKS = 3


def one_call(comm, draw, turn):
    """A random call, the same on every rank, with its result checked."""
    rank, size = comm.rank, comm.size
    count = draw.choice([1, 7, 300]) if draw.random() < 0.99 else draw.choice([20_000, 300_000])
    x = np.full(count, turn + rank)
    root, after, before = draw.randrange(size), (rank + 1) % size, (rank - 1) % size
    everyone = turn + np.arange(size)
    match draw.randrange(10):
        case 0:
            got, expected = comm.barrier() is None, True
        case 1:
            got, expected = comm.all_gather(x), everyone[:, None]
        case 2:
            got, expected = comm.all_reduce(x), everyone.sum()
        case 3:
            got, expected = comm.broadcast(x, root), turn + root
        case 4:
            got, expected = comm.reduce_scatter(np.stack([x] * size), "max"), everyone[-1]
        case 5:
            got, expected = comm.all_to_all(np.stack([x] * size)), everyone[:, None]
        case 6:
            got, expected = comm.exchange([(x, after)], [(x * 0, before)])[0], turn + before
        case 7:
            work = comm.irecv(x * 0, before)
            comm.send(x, after)
            got, expected = work.wait(), turn + before
        case 8:
            got, expected = comm.all_reduce(x[::-1], "min", async_op=True).wait(), turn
        case _:
            got, expected = [d["x"] for d in comm.all_gather_object({"x": x})], everyone[:, None]
    if not np.all(np.equal(got, expected)):
        print(f"wrong result on rank {rank} in turn {turn}", flush=True)
        os._exit(9)


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20, len(os.listdir("/proc/self/fd"))


def long_run(backend, calls):
    draw, marks = random.Random(0), []
    with anycomm.init(backend, timeout=60) as comm:
        for turn in range(calls):
            one_call(comm, draw, turn)
            if (turn + 1) % (calls // 10) == 0:
                marks.append(usage())
        (first, opened), (last, still) = marks[0], marks[-1]
        print(
            f"rank {comm.rank}: {calls:,} calls on {backend}; after the first tenth and at the "
            f"end, {first:.1f} and {last:.1f} MiB, {opened} and {still} descriptors"
        )
    return int(last - first > 8 or still > opened)


def until_killed(backend, seed):
    draw = random.Random(seed)
    try:
        with anycomm.init(backend, timeout=20) as comm:
            print("ready", flush=True)
            for turn in range(10**9):
                one_call(comm, draw, turn)
    except anycomm.PeerLostError as error:
        print("lost", *error.ranks, time.time())
    return 0


def survivors_of(job):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process.name] * (job.encode() in (process / "environ").read_bytes())
    return found


def kill_one(backend, seed):
    """The seconds until the last survivor had named the victim."""
    draw, job = random.Random(seed), uuid.uuid4().hex
    shared = {"ANYCOMM_JOB": job, "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(RANKS)):
            process = subprocess.Popen(
                [sys.executable, __file__, "--backend", backend, "--as-victim", str(seed)],
                env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in ranks:
            assert "ready\n" in iter(process.stdout.readline, ""), "a rank did not start"
        time.sleep(draw.random() / 20)
        victim, killed_at = draw.randrange(RANKS), time.time()
        ranks.pop(victim).send_signal(signal.SIGKILL)
        delays = []
        for process in ranks:
            said = process.communicate(timeout=15)[0]
            if f"PeerLostError: rank {victim} died" in said:  # ended inside its library
                delays.append(time.time() - killed_at)
                continue
            assert f"lost {victim} " in said, f"seed {seed}: a survivor said {said!r}"
            delays.append(float(said.split(f"lost {victim} ")[1].split()[0]) - killed_at)
    limit = time.monotonic() + 2
    while survivors_of(job):
        assert time.monotonic() < limit, f"seed {seed}: processes were left behind"
    return max(delays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="shm")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=200, help="none under mpi, which ends the job")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--as-victim", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    backend = options.backend
    if options.as_rank:
        return long_run(backend, options.calls)
    if options.as_victim is not None:
        return until_killed(backend, options.as_victim)
    files = set(os.listdir("/dev/shm"))
    argv = [sys.executable, __file__, *sys.argv[1:], "--as-rank"]
    if options.calls and spawn.run(argv, RANKS, mpi=backend == "mpi"):
        return 1
    if options.kills and backend != "mpi":
        delays = [kill_one(backend, seed) for seed in range(options.kills)]
        print(
            f"{len(delays)} kills, each named by every survivor: median "
            f"{statistics.median(delays):.3f} s, longest {max(delays):.3f} s"
        )
    assert set(os.listdir("/dev/shm")) <= files, "files were left in /dev/shm"
    return 0


if __name__ == "__main__":
    sys.exit(main())
