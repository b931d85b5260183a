"""A rank's side of `rebuild`: vote at the hub, move to its new session, and start there."""

import queue
import socket

from anycomm._control import meeting, membership, network, protocol, sockets
from anycomm._control.client import Client, join_hub
from anycomm._control.faults import HUB, Fault
from anycomm._control.membership import Formed
from anycomm._control.protocol import Message
from anycomm._core import clock
from anycomm._core.health import State
from anycomm._errors import CommError, CommTimeoutError, PeerLostError, traceback_of
from anycomm._runtime import exit_handlers, shutdown, startup
from anycomm._runtime.group import Group
from anycomm._runtime.monitor import Job
from anycomm._runtime.settings import Settings
from anycomm._runtime.startup import Origin

GRACE_SECONDS = 1.0
"""What the vote still gets when the roll call has used up the time. The ranks that were waiting in
that need it to hear of the timeout, and to vote."""
START_SECONDS = 10.0
"""The least that a new backend gets to connect, however short the time for the vote is."""
MOST_FAILED_STARTS = 3
"""Of those that no newcomer, and no rank's death, may explain."""


def follow(formed: Formed, sender: Client, secret: bytes, timeout: float) -> Client:
    """Join the session that the hub has announced on that connection."""
    host, place = formed["host"], formed["place"]
    try:
        if host is None and sender.sock.family != socket.AF_UNIX:
            host = network.plain(sender.sock.getpeername()[0])
        sock = sockets.connect(host, place, min(timeout, 86400.0))
    except OSError as error:
        raise CommError(
            f"the hub gave this process a rank, but its new session can't be reached ({error}): "
            "it was left out for coming late, the hub has ended, or a firewall is in the way"
        ) from None
    try:
        return join_hub(sock, secret, formed["rank"], formed["size"], timeout, formed["tag"])
    except BaseException:
        sock.close()
        raise


class Rebuilding:
    """A process's way to its next communicator, through any groups that fail as they start."""

    def __init__(self, group: Group, settings: Settings, origin: Origin) -> None:
        self.group = group
        """The latest."""
        self._settings, self._origin = settings, origin
        self._failed_starts = 0

    @classmethod
    def of(cls, group: Group) -> "Rebuilding":
        """The next group is to have this one's backend, and each rank its device."""
        settings = Settings(
            group.name, group.timeout, group.device, group.check_setting, group.two_levels
        )
        return cls(group, settings, Origin(None, group.job.local_rank, group.rank))

    def run(self, min_size: int, timeout: float | None, began: float, told: bool) -> Group:
        """A started group, which is the present one if nothing is to change."""
        timeout, self._failed_starts = timeout or self._settings.timeout, 0
        seconds = max(began + timeout - clock.now(), min(timeout, GRACE_SECONDS))
        if not self._move_on(min_size, timeout, seconds, told):
            return self.group
        return self.start(min_size, timeout)

    @exit_handlers.deferring()
    def start(self, min_size: int, timeout: float) -> Group:
        """Start the latest group. If a rank is lost meanwhile, the rest go on to another."""
        while True:
            try:
                limit = max(timeout, min(self._settings.timeout, START_SECONDS))
                startup.start(self.group, self._settings, self._origin, limit)
            except BaseException as error:
                if not (isinstance(error, CommError) and self._may_try_again()):
                    shutdown.close(self.group, None)
                    raise
            else:
                return self.group
            self._move_on(min_size, timeout, timeout, told=True)

    def _may_try_again(self) -> bool:
        """Whoever may be why the group can't start gives up, so that the others can start."""
        fault, job = self.group.fault, self.group.job
        assert fault
        if fault.kind in ("lost", "remote"):  # that rank has gone
            return True
        # A newcomer that can't be reached fails a member's backend, so newcomers give up first.
        if self._origin.previous_rank is None or job.started_by == "init":
            return False
        if None in (job.previous_ranks or ()):
            return True
        self._failed_starts += 1
        is_own = fault.ranks == [job.rank] and fault.kind != "timeout"
        return not is_own and self._failed_starts < MOST_FAILED_STARTS

    def _move_on(self, min_size: int, timeout: float, seconds: float, told: bool) -> bool:
        """Close the latest group for one that is yet to start; false if nothing is to change."""
        old, job = self.group, self.group.job
        if old.state == State.CLOSED:
            raise CommError(job.left_out, [job.rank]) if job.left_out else old.error()
        if job.control is None:
            if min_size > 1:
                raise CommTimeoutError(
                    f"rebuild can't reach a min_size of {min_size}: this process was started "
                    "alone, and no other can join it; use connect, or `anycomm run --restarts`"
                )
            successor: Job | None = Job(0, 1, None, None)
        else:
            successor = _Vote(old, min_size, timeout).cast(seconds)
        if successor is None:
            return False
        successor.inherit(job)
        self.group = startup.first_group(successor, self._settings)
        with startup.closed_on_failure(self.group):
            shutdown.retire(old, timeout, told)
        return True


class _Vote:
    def __init__(self, group: Group, min_size: int, timeout: float) -> None:
        self._group, self._job = group, group.job
        self._min_size, self._timeout = min_size, timeout

    def cast(self, seconds: float) -> Job | None:
        """The next job, which has joined its session; None if nothing is to change."""
        group, job = self._group, self._job
        try:
            answer = self._ask(seconds)
            if answer["t"] == "formed":
                assert job.control
                formed = protocol.parse(answer, Formed)
                control = follow(formed, job.control, job.secret, group.timeout)
                return Job(formed["rank"], formed["size"], control, job.hub_id)
        except BaseException as error:
            # The hub may yet count the vote, so this process can't stay in the group.
            if not isinstance(error, CommError):
                shutdown.blame(group, f"was interrupted in rebuild():\n{traceback_of(error)}")
            group.abort(str(error))
            group.raised = True
            shutdown.close(group, None)
            raise
        if answer["t"] == "failed":
            raise self._failure(protocol.parse(answer, protocol.Failed))
        return None

    def _ask(self, seconds: float) -> Message:
        job, broken = self._job, self._group.state != State.OPEN
        job.send(membership.Rebuild(t="rebuild", min_size=self._min_size, broken=broken))
        if (answer := self._wait(seconds)) is None:
            job.send(protocol.Expired(t="expired"))
            answer = self._wait(job.verdict_seconds)
        if answer is None:
            text = f"rank {job.rank} timed out in rebuild(), and has no answer from {HUB}"
            raise CommTimeoutError(f"{text}. The hub is stopped, or its host can't be reached")
        return answer

    def _wait(self, seconds: float) -> Message | None:
        job, deadline = self._job, clock.now() + seconds
        while True:
            if job.left_out:
                raise CommError(job.left_out, [job.rank])
            hub_loss = job.hub_loss  # read first, since an answer may have come just before it
            try:
                return job.answers.get(timeout=0 if hub_loss else clock.LOOK_SECONDS)
            except queue.Empty:
                pass
            if hub_loss:
                text = f"can't rebuild, since only the hub can say who is in: {hub_loss.text}"
                raise job.with_hosts(PeerLostError(text, hub_loss.ranks), hub_loss.ranks)
            if clock.now() >= deadline:
                return None

    def _failure(self, failed: protocol.Failed) -> CommError:
        """The program may call `rebuild` again."""
        job, absent = self._job, failed["ranks"]
        text = f"rank {job.rank} gave up in rebuild(), with a timeout of {self._timeout:g} s: "
        text += failed["text"]
        if absent and self._group.state == State.OPEN:
            job.report(Fault("timeout", absent, text))
        self._group.raised |= self._group.state != State.OPEN
        return job.with_hosts(meeting.to_error({**failed, "text": text}), absent)
