"""From a SIGKILL to the survivors' next finished all_reduce: `rebuild` against torchrun's restart.

Both jobs run one loop of 8 B all_reduces on one backend, and import no more than that needs.
torchrun looks at its workers every 10 ms, in place of its default of 100.
"""

import contextlib
import os
import random
import select
import signal
import subprocess
import sys
import time

import numpy as np

import anycomm
from anycomm.harness.statistics import median, paired_ratio

MOST_SECONDS, LEAST_RATIO = 0.2, 10
# torchrun listens on every interface, so each job gets a network that has only loopback.
OWN_NETWORK = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
OWN_NETWORK += ["sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]


def be_a_rank(rebuilds):
    """It says when it has finished its first all_reduce with each communicator."""
    comm, x = anycomm.init(timeout=60), np.zeros(1)
    known = None
    while True:
        try:
            comm.all_reduce(x)
            if comm is not known:
                known = comm
                os.write(1, b"%d %d %f\n" % (os.getpid(), comm.size, time.monotonic()))
        except anycomm.PeerLostError:
            if not rebuilds:
                os._exit(1)  # the quickest way out
        comm = comm.rebuild() if rebuilds else comm


class Job:
    """It is stopped while the other one is timed."""

    def __init__(self, argv, ranks, env):
        self._name, self._ranks, self._text = argv[0], ranks, b""
        self._process = subprocess.Popen(
            [*OWN_NETWORK, sys.executable, "-m", *map(str, argv)],
            env={**os.environ, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._pids = []

    def start(self):
        self._pids = list(self._finished(self._ranks))
        self._signal(signal.SIGSTOP)

    def close(self):
        self._signal(signal.SIGCONT)
        self._process.terminate()
        self._process.communicate()

    def _signal(self, number):
        for pid in (self._process.pid, *self._pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _finished(self, size):
        """When each rank of the next communicator of that size had finished an all_reduce."""
        times, output = {}, self._process.stdout
        while len(times) < size:
            while b"\n" not in self._text:
                ready = select.select([output], [], [], 120)[0]
                if not (data := ready and os.read(output.fileno(), 4096)):
                    raise SystemExit(f"{self._name}'s job has hung or ended")
                self._text += data
            line, _, self._text = self._text.partition(b"\n")
            pid, found, when = line.split()
            if int(found) == size:
                times[int(pid)] = float(when)
        return times

    def recover(self, draw, shrinks):
        """The seconds until work goes on, and until it does with all the ranks."""
        self._signal(signal.SIGCONT)
        time.sleep(0.3 + draw.random() / 10)
        killed_at = time.monotonic()
        os.kill(draw.choice(self._pids), signal.SIGKILL)
        survivors = self._finished(self._ranks - 1) if shrinks else None
        everyone = self._finished(self._ranks)
        self._pids = list(everyone)
        self._signal(signal.SIGSTOP)
        return [max(times.values()) - killed_at for times in (survivors or everyone, everyone)]


def run(script, backend, ranks, rounds, seed):
    ours = ["anycomm", "run", "-n", ranks, "--restarts", rounds, script, "--as", "rebuilding"]
    theirs = ["torch.distributed.run", "--nproc-per-node", ranks, "--max-restarts", rounds]
    theirs += ["--monitor-interval", 0.01, "--master-addr", "127.0.0.1"]
    theirs += ["--local-addr", "127.0.0.1", script, "--as", "restarted"]
    env = {"ANYCOMM_BACKEND": backend, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    draw, times = random.Random(seed), ([], [])
    with contextlib.ExitStack() as stack:
        jobs = []
        for argv in (ours, theirs):
            jobs.append(stack.enter_context(contextlib.closing(Job(argv, ranks, env))))
            jobs[-1].start()
        for turn in range(rounds):
            for side in (turn % 2, 1 - turn % 2):
                times[side].append(jobs[side].recover(draw, shrinks=side == 0))
    (goes_on, whole), (restarted, _) = (np.transpose(each) for each in times)
    print(f"| from a SIGKILL, {ranks} ranks on {backend} | median | longest | torchrun's / it |")
    print("| --- " * 4 + "|")
    rows = {"the survivors' next all_reduce": goes_on, "the next with the replacement": whole}
    for name, seconds in {**rows, "torchrun's restart": restarted}.items():
        ratio = paired_ratio(restarted, seconds)
        interval = " [{:.1f}, {:.1f}]".format(*ratio.interval) if ratio.interval else ""
        cell = f"{ratio.value:.1f}x{interval}" if name in rows else ""
        print(f"| {name} | {median(seconds) * 1e3:.0f} ms | {max(seconds) * 1e3:.0f} ms | {cell} |")
    return median(goes_on) < MOST_SECONDS and paired_ratio(restarted, goes_on).value >= LEAST_RATIO
