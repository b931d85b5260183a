"""Ends the sessions of a job's ranks. As a script it does so once its input closes.

The launcher holds the other end of that pipe, so the ranks end even if it is killed outright. It
writes each session's id there, and the negative of one that has ended.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection


def live_processes(sessions: Collection[int]) -> list[int]:
    """The live processes in these sessions."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    if file.read().rpartition(b")")[2].split()[:1] != [b"Z"]:
                        found.append(pid)
    return found


def end(
    sessions: Collection[int],
    grace: float = 3.0,
    numbers: Collection[int] = (signal.SIGTERM, signal.SIGKILL),
) -> None:
    """Send SIGTERM, so that mpirun can remove its files, then SIGKILL after `grace` seconds."""
    for number in numbers:
        limit = time.monotonic() + grace
        signalled = set()
        while (alive := live_processes(sessions)) and time.monotonic() < limit:
            for pid in alive:
                if pid not in signalled:
                    signalled.add(pid)
                    with contextlib.suppress(OSError):
                        os.kill(pid, number)
            time.sleep(0.01)


if __name__ == "__main__":
    words = [int(word) for word in sys.stdin.read().split()]
    end([word for word, live in {abs(word): word > 0 for word in words}.items() if live])
