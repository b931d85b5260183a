"""One communicator's ranks, and its conversation with the hub."""

import itertools
import threading
from collections.abc import Callable

from anycomm._control.faults import Fault
from anycomm._control.protocol import Message
from anycomm._core import call_log
from anycomm._core.call_log import Call, Lane
from anycomm._core.procedure import Procedure
from anycomm._device import CPU, Device
from anycomm._errors import CommError
from anycomm._outline import bounded
from anycomm._runtime.arrivals import HubArrivals
from anycomm._runtime.background_check import HubChecker
from anycomm._runtime.health import GroupHealth
from anycomm._runtime.monitor import Job

_ids = itertools.count()


class _Reply:
    """A handle on the hub's answer, which the monitor thread brings."""

    def __init__(self, group: GroupHealth, arrived: Callable[[], object]) -> None:
        self._group, self._arrived = group, arrived

    def done(self) -> bool:
        return bool(self._arrived())

    def wait(self, seconds: float) -> bool:
        with self._group.news:
            self._group.news.wait_for(self._arrived, seconds)
        return self.done()


class Group(GroupHealth):
    procedure: Procedure
    """The latest init, split or close. Only the thread that makes it uses it."""

    def __init__(self, job: Job, key: int, members: list[int], timeout: float) -> None:
        super().__init__(job, next(_ids), key, members, timeout)
        # Set during start-up, and then only read.
        self.device: Device = CPU
        self.framework: str | None = None
        """The array framework that allocates memory on `device`."""
        self.check_setting: bool | None = None
        self.two_levels = True
        self._asking = threading.Lock()
        self._replies: list[Message] = []  # appended by the monitor thread, taken by the caller

    @property
    def collectives(self) -> int:
        return self.executor.log.collectives

    def on_one_host(self) -> bool:
        return len({self.job.hosts[member] for member in self.members}) == 1

    # Asking the hub

    def begin(self, call: Call | str, timeout: float | None = None, since: float = 0) -> Procedure:
        """The context of a call that runs in plain Python."""
        self.procedure = Procedure(self.executor, call, timeout, since)
        return self.procedure

    def ask(self, message: Message) -> Message:
        """Wait, within the current procedure, for the hub's reply."""
        self.job.send({**message, "group": self.key})
        return self.await_reply()

    def await_reply(self) -> Message:
        self.procedure.wait_for(_Reply(self, lambda: self._replies))
        return self._replies.pop()

    def gather(self, value: str, ranks: list[int] | None = None) -> list[str]:
        """Every rank's value, or those of `ranks`, which alone then take part."""
        if len(ranks or self.members) == 1:
            return [value]
        among = {} if ranks is None else {"among": [self.members[rank] for rank in ranks]}
        reply = self.ask({"t": "gather", "value": value, **among})
        return [reply["values"][index] for index in reply["index"]]

    def await_sent_counts(self, peers: set[int]) -> dict[int, int]:
        """How many messages each has sent to this rank, which is known once it begins to close."""
        others = peers - {self.rank}
        self.procedure.wait_for(_Reply(self, lambda: all(each in self.departed for each in others)))
        own = sum(sent for peer, sent, _ in self.executor.log.message_counts() if peer == self.rank)
        return {self.rank: own, **{peer: self.departed[peer][1] for peer in others}}

    def ask_who_is_late(self, calls: list[Call], seconds: float) -> CommError:
        """The error of a wait that has given up on calls that go on."""
        question = {"t": "timeout", "wait": self.describe_wait(calls), "seconds": seconds}
        with self._asking, self.begin(calls[0]):
            return self.error_for(Fault(*self.ask({**question, "goes_on": True})["fault"]))

    # On the monitor thread

    def receive(self, message: Message) -> None:
        checker = self.executor.checker
        with self.news:
            if message["t"] == "verified":
                assert isinstance(checker, HubChecker)
                checker.verify(message["lane"], message["count"])
            elif message["t"] in ("probing", "sent"):
                assert isinstance(self.executor.arrivals, HubArrivals)
                self.executor.arrivals.receive(message)
            elif message["t"] == "departed":
                for _, closing in message["ranks"]:
                    mine = [counts for peer, *counts in closing["messages"] if peer == self.rank]
                    sent, received = mine[0] if mine else (0, 0)
                    self.departed[closing["rank"]] = (closing["collectives"], sent, received)
                self.peers_left = True
            else:
                self._replies.append(message)
                self.dismissed |= message["t"] == "closed"
            self.news.notify_all()

    def unfinished_calls(self) -> list[Call]:
        return [call for request in self.executor.unfinished() for call in request.calls()]

    def unverified_results(self) -> list[Call]:
        checker = self.executor.checker
        if not isinstance(checker, HubChecker):
            return []
        unfinished = {*self.unfinished_calls(), *(call for call, _ in self.dropped)}
        return [
            call
            for call in checker.unverified()
            if not (call.sending or call.refusal or call in unfinished)
        ]

    def waiting(self) -> Message | None:
        """What this rank is waiting for, if anything. A close that drains waits for its work."""
        awaited = [request for request in self.executor.unfinished() if request.awaited]
        awaited.sort(key=lambda request: isinstance(request, Procedure))
        calls = awaited[0].calls() if awaited else []
        return self.describe_wait(calls) if calls else None

    def describe_call(self, lane: int, number: int, outline: bool) -> Message:
        """The call that had this number here, and whether it was checked before data moved.

        With `outline`, a container's leaves too.
        """
        checker, early, kept = self.executor.checker, True, []
        if isinstance(checker, HubChecker):
            collective = lane == Lane.COLLECTIVES
            early = checker.holds_collectives if collective else checker.holds_messages
            kept = checker.unverified()
        for call in (*self.unfinished_calls(), *kept, *call_log.recent()):
            if (call.group, call.lane, call.number) == (self.id, lane, number):
                contents = call.contents
                leaves = bounded(contents.outline()) if contents and outline else []
                return {
                    **({"outline": leaves} if contents else {}),
                    "call": call.describe(self.members),
                    "signature": call.signature,
                    "refusal": call.refusal,
                    "early": early,
                }
        return {"early": early}
