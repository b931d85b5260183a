"""`anycomm run --restarts`: a job that outlives its ranks.

The launcher opens an entrance, through which `init` then goes. It numbers its processes, and the
hub tells it which of them are in the group.
"""

import contextlib
import math
import time
from collections.abc import Mapping

from anycomm._control import address, membership, network, protocol
from anycomm._control.hub_lease import HubLease
from anycomm._launch import spawn
from anycomm._launch.variables import PROCESS
from anycomm._runtime import dump
from anycomm._runtime.monitor import reap_hubs


class RestartedRanks(spawn.Ranks):
    """Up to `restarts` ranks that fail are started again. The others go on in any case."""

    def __init__(self, restarts: int) -> None:
        super().__init__(mpi=False)
        self._restarts = self._restarts_left = restarts
        self._commands: list[spawn.Command] = []  # by rank
        self._numbers: list[int] = []  # of each rank's latest process
        self._started = 0
        self._over = False  # the last group has ended
        self._lease: HubLease | None = None
        # These hold the numbers of processes.
        self._members: set[int] | None = None  # of the latest group, if one has formed
        self._waiting: set[int] = set()  # replacements that no group has admitted
        self._left_out: set[int] = set()
        self._endings: dict[int, int] = {}  # their statuses; negative for a signal

    def add(self, command: spawn.Command) -> None:
        if self._lease is None:
            self._open_entrance(command.env)
        self._commands.append(command)
        self._numbers.append(self._started)
        super().add(self._numbered(command))

    def _open_entrance(self, env: Mapping[str, str]) -> None:
        self._lease = HubLease(None, int(env["WORLD_SIZE"]), 600.0)
        with network.listen_locally(
            address.local_name(f"anycomm:{env['ANYCOMM_JOB']}")
        ) as listener:
            self._lease.open_entrance([listener], b"", "launcher")
        self._hub = self._lease.conversation()

    def _numbered(self, command: spawn.Command) -> spawn.Command:
        self._started += 1
        return command._replace(env={**command.env, PROCESS: str(self._started - 1)})

    def _listen_to_hub(self) -> None:
        with contextlib.suppress(OSError):  # the ranks report a hub that has ended
            while message := self._hub.receive(0):
                if message["t"] == "members":
                    news = protocol.parse(message, membership.Members)
                    self._members = set(news["processes"])
                    self._waiting -= self._members
                    self._left_out.update(news["left_out"])

    def _running(self) -> set[int]:
        return {each for rank, each in enumerate(self._numbers) if rank not in self._statuses}

    def _collect(self) -> None:
        if self._lease:
            self._listen_to_hub()
        super()._collect()
        running = self._running()
        if self._limit < math.inf or (self._members is None and running):
            return
        if not running - self._waiting - self._left_out:
            self._failure, self._over = self._outcome(), True
            # Those that were left out get the time to say so.
            self._limit = time.monotonic() + (spawn.GRACE if running & self._left_out else 0)

    def _ended(self, rank: int, status: int, killed: bool) -> None:
        if self._limit < math.inf:
            return
        self._listen_to_hub()
        self._endings[self._numbers[rank]] = -status if killed else status
        if not status:
            return
        what = spawn.ending(status, killed)
        others = self._running() - self._waiting - self._left_out
        if self._members is not None and not others:
            dump.say(f"anycomm: rank {rank} {what}, and no other is left")
        elif self._restarts_left:
            self._restarts_left -= 1
            count = f"{self._restarts - self._restarts_left} of {self._restarts}"
            dump.say(f"anycomm: rank {rank} {what}; starting it again ({count})")
            self._numbers[rank] = self._started
            self._waiting.add(self._started)
            self._replace(rank, self._numbered(self._commands[rank]))
        else:
            dump.say(f"anycomm: rank {rank} {what}; the job goes on without it")
            self._hub.send(membership.Absent(t="absent", rank=rank))

    def _outcome(self) -> int:
        """Only the last group counts. Its ranks that were killed don't, if any other ended well."""
        last = self._members or set(self._numbers)
        statuses = [status for each, status in self._endings.items() if each in last]
        failures = [status for status in statuses if status > 0 or (status and 0 not in statuses)]
        return abs(failures[0]) if failures else 0

    def _exit_status(self, finished: bool) -> int:
        return super()._exit_status(self._over)

    def _note_ending(self, ranks: list[int]) -> None:
        if self._failure or any(self._numbers[rank] not in self._waiting for rank in ranks):
            super()._note_ending(ranks)

    def first_failure(self) -> str:
        return ""  # each was reported when it happened

    def kill(self) -> None:
        try:
            super().kill()
        finally:
            if self._lease:
                self._lease.close()
                self._lease = None
                reap_hubs()
