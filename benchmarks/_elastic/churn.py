"""Random kills and rejoins in one job, with every result checked and every resource watched."""

import json
import os
import random
import resource
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import anycomm

STALL_SECONDS = 60
COUNTS = (1, 300, 20_000, 1 << 20)


def say(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def usage(pid):
    """MiB, descriptors and threads."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/{pid}/{part}")) for part in ("fd", "task"))
    return pages * resource.getpagesize() / 2**20, *counts


def checked_call(comm, step):
    """On new arrays, so that any which a failed call keeps show as growth."""
    draw, rank, size = random.Random(step), comm.rank, comm.size
    x, everyone = np.full(draw.choice(COUNTS), step + rank), step + np.arange(size)
    match draw.randrange(5):
        case 0:
            got, expected = comm.all_reduce(x, out=x * 0), everyone.sum()
        case 1:
            got, expected = comm.all_gather(x), everyone[:, None]
        case 2:
            got, expected = comm.broadcast(x, step % size), everyone[step % size]
        case 3:
            after, before = (rank + 1) % size, (rank - 1) % size
            got, expected = comm.exchange([(x, after)], [(x * 0, before)])[0], everyone[before]
        case _:
            got, expected = comm.all_reduce(x, "max", async_op=True).wait(), everyone[-1]
    return np.all(got == expected)


def be_a_rank():
    """`total` is the sum of the steps so far, unless one was lost or applied twice."""
    comm, step, total = anycomm.init(timeout=STALL_SECONDS), 0, 0
    shared = None  # the communicator whose ranks are known to hold one state
    while True:
        try:
            if comm is not shared:
                steps = comm.all_gather_object(step)
                step, total = comm.broadcast_object((step, total), steps.index(max(steps)))
                pids, shared = comm.all_gather_object(os.getpid()), comm
                say(pid=os.getpid(), members=pids, step=step)
            if not checked_call(comm, step) or total != step * (step - 1) // 2:
                say(wrong=step)
            step, total = step + 1, total + step
        except anycomm.PeerLostError:
            pass
        comm = comm.rebuild()


class Job:
    def __init__(self, process, ranks):
        self._process, self._ranks = process, ranks
        self._text, self._seen = b"", {}
        self.step = 0

    def whole(self, without=()):
        """The ranks' pids, once each has said that the group is back to its full size."""
        limit, output = time.monotonic() + STALL_SECONDS, self._process.stdout
        while True:
            for members in self._seen.values():
                agreed = all(self._seen.get(pid) == members for pid in members)
                if agreed and len(members) == self._ranks and not set(members) & set(without):
                    self._seen = dict.fromkeys(members, members)
                    return members
            if not select.select([output], [], [], max(limit - time.monotonic(), 0))[0]:
                raise SystemExit(f"the job hung at step {self.step}")
            if not (data := os.read(output.fileno(), 1 << 16)):
                raise SystemExit("the job ended")
            *lines, self._text = (self._text + data).split(b"\n")
            for said in map(json.loads, lines):
                if "wrong" in said:
                    raise SystemExit(f"a wrong result at step {said['wrong']}")
                self._seen[said["pid"]], self.step = said["members"], said["step"]

    def hub(self):
        children = Path(f"/proc/{self._process.pid}/task").glob("*/children")
        pids = [int(pid) for file in children for pid in file.read_text().split()]
        (hub,) = [pid for pid in pids if b"hub_server" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        return hub, len(pids)


def run(script, backend, ranks, kills, seed):
    """One rank is never killed, so that growth can show. Gives whether nothing grew.

    A quarter of the kills are followed at once by another, to land in the rebuild.
    """
    draw, marks, done, doubles = random.Random(seed), [], 0, 0
    argv = ["run", "-n", ranks, "--restarts", kills, "--backend", backend, script, "--as", "churn"]
    argv = [sys.executable, "-m", "anycomm", *map(str, argv)]
    # glibc would keep tens of MiB of freed arrays in its heap, and so hide a leak or feign one.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.set_blocking(process.stderr.fileno(), False)
        try:
            job = Job(process, ranks)
            members = job.whole()
            witness = members[-1]
            while done < kills:
                count = min(1 + (draw.random() < 0.25), kills - done, ranks - 1)
                victims = draw.sample([pid for pid in members if pid != witness], count)
                for pid in victims:
                    time.sleep(draw.random() / 12)
                    os.kill(pid, signal.SIGKILL)
                done, doubles = done + count, doubles + count - 1
                before, members = members, job.whole(without=victims)
                said = (process.stderr.read() or b"").decode(errors="replace")
                if ended := set(before) - set(members) - set(victims):
                    raise SystemExit(f"{len(ended)} more ended after kill {done}:\n{said}")
                hub, children = job.hub()
                marks.append((*usage(witness), *usage(hub)[:2], children))
        except SystemExit:
            print((process.stderr.read() or b"").decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.terminate()
    return report(marks, f"{done} kills on {backend}, {doubles} of them soon after another", job)


def report(marks, title, job):
    """A rank's memory swings with the call that it is in, so each tenth gives its least."""
    tenth = max(len(marks) // 10, 1)
    first, last = np.min(marks[tenth : 2 * tenth], 0), np.min(marks[-tenth:], 0)
    print(f"{title}; {job.step:,} checked steps, no hang and no wrong result\n")
    print("| | second tenth | last tenth |\n| --- | --- | --- |")
    names = [f"the oldest rank's {what}" for what in ("MiB", "descriptors", "threads")]
    names += ["the hub's MiB", "the hub's descriptors", "the launcher's processes"]
    for name, before, after in zip(names, first, last, strict=True):
        print(f"| {name} | {round(before, 1):g} | {round(after, 1):g} |")
    return bool(np.all(last - first <= [2, 0, 0, 2, 0, 0]))
