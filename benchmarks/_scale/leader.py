"""Rank 0 of the simulated job, which is real: it runs `init` and a barrier, and gets the error.

Its backend only gathers addresses. It prints what it gathers, for the simulated ranks to imitate.
"""

import json
import sys
import time

import anycomm
from anycomm._runtime.monitor import Job
from anycomm.plugin import Backend, BackendInfo, register

ADDRESS = b"address of rank 0"


class Never:
    def done(self):
        return False

    def wait(self, seconds):
        time.sleep(min(seconds, 0.002))
        return False


class Unconnected(Backend):
    def __init__(self, rank, size, device, bootstrap):
        super().__init__(rank, size, device, bootstrap)
        assert len(set(bootstrap.all_gather(ADDRESS))) == size

    def post(self, sends, recvs, stream):
        return Never()


def say(**fields):
    print(json.dumps(fields), flush=True)


def main():
    def send(job, message, send=Job.send):
        if message["t"] == "gather":
            say(gather=message)
        send(job, message)

    Job.send = send
    register(BackendInfo("simulated", 1, lambda: Unconnected))
    init = anycomm.init  # which imports the runtime
    say(ready=True)
    sys.stdin.readline()
    comm = init("simulated", timeout=120)
    say(started=True)
    try:
        comm.barrier()
    except anycomm.CommError as error:
        say(error=type(error).__name__, ranks=error.ranks, text=str(error))
    sys.stdin.readline()
    comm.close()
