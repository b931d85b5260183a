"""A communicator's standing with the other ranks: its deadlines, its faults and their errors."""

import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from anycomm import _errors
from anycomm._control.faults import Fault, name_ranks
from anycomm._control.protocol import Message
from anycomm._lib.ledger import Ledger
from anycomm._native import recorder
from anycomm._native.fast import Line
from anycomm._native.recorder import Call
from anycomm._runtime import dump
from anycomm._runtime.monitor import Job

ECHO_SECONDS = 1.0
MOST_TEXT = 1 << 16

_ids = itertools.count()

abandoned: list[object] = []
"""What failed work was given. A library, or a peer, may still write to it, so it is never freed."""


class ClosedError(_errors.CommError, ValueError):
    """The communicator was closed, or belongs to another process."""


_ERRORS: dict[str, type[_errors.CommError]] = {
    "mismatch": _errors.MismatchError,
    "timeout": _errors.CommTimeoutError,
    "lost": _errors.PeerLostError,
    "remote": _errors.RemoteError,
    "backend": _errors.RemoteError,
    "unavailable": _errors.BackendUnavailableError,
    "closed": ClosedError,
}


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()[-MOST_TEXT:]


class Condition:
    """A handle that is done when a test holds, which the monitor thread brings about."""

    def __init__(self, group: "Group", test: Callable[[], object]) -> None:
        self._group, self._test = group, test

    def done(self) -> bool:
        return bool(self._test())

    def wait(self, seconds: float) -> bool:
        with self._group.news:
            self._group.news.wait_for(lambda: self._test() or self._group.fault, seconds)
        return self.done()


class Group(Line):
    """`key` is the same on all its ranks; `members` are their ranks in the job."""

    def __init__(self, job: Job, key: int, members: list[int], timeout: float) -> None:
        super().__init__(next(_ids), members.index(job.rank), len(members))
        self.job, self.key, self.members, self.timeout = job, key, members, timeout
        self.name = ""
        self.news = threading.Condition()
        self.replies: list[Message] = []
        self.ledger = Ledger(self)
        self.strict = True
        """Whether a mismatch is found before data moves."""
        self.calls: list[Call] | None = None
        """What is left of the blocking call, if it is more than `current`."""
        self.raised = False
        self._departed: dict[int, tuple[int, int, int]] = {}
        self.expired = False
        self._stuck_since = 0.0

    # What it is doing

    def describe(self, call: Call) -> str:
        number = {-2: "", -1: f"call {call.number + 1} "}.get(call.lane, "")
        among = f" among {name_ranks(self.members)}" if self.size < self.job.size else ""
        return f"{number}{call.describe(self.members)}{among}"

    def blocked_in(self) -> list[Call]:
        current = self.current
        return list(self.calls or [current]) if current else []

    def unfinished(self) -> list[Call]:
        return self.blocked_in()

    def waiting(self, calls: list[Call] | None = None) -> Message | None:
        """For the hub: the calls that this rank can't get past."""
        calls = calls or self.blocked_in()
        if not calls:
            return None
        first = calls[0]
        wait = {"group": self.key, "name": first.name, "number": first.number}
        if first.peer >= 0:
            wait["peers"] = sorted({self.members[call.peer] for call in calls})
        return {**wait, "text": self.describe(first)}

    def testify(self, lane: int, number: int) -> Message:
        """For the hub: the call that had this number here."""
        early = self.strict and (lane < 0 or self.board is not None or self.ledger.holds_messages)
        for call in (*self.unfinished(), *self.ledger.kept(lane), *recorder.recent()):
            if (call.group, call.lane, call.number) == (self.id, lane, number):
                text, refusal = call.describe(self.members), call.refusal
                return {
                    "call": text,
                    "signature": call.signature,
                    "refusal": refusal,
                    "early": early,
                }
        return {"early": early}

    # Talking to the hub

    def flush(self) -> None:
        self.ledger.flush()

    def receive(self, message: Message) -> None:
        with self.news:
            if message["t"] == "verified":
                self.ledger.verify(message["lane"], message["count"])
            elif message["t"] == "departed":
                for rank, closing in message["ranks"]:
                    mine = [counts for peer, *counts in closing["messages"] if peer == self.rank]
                    sent, received = mine[0] if mine else (0, 0)
                    self._departed[closing["rank"]] = (closing["collectives"], sent, received)
                    assert self.members[closing["rank"]] == rank
            else:
                self.replies.append(message)
            self.news.notify_all()

    def ask(self, message: Message) -> Message:
        """Wait, within the current call, for the hub's reply."""
        inside = self.inside
        self.job.send({**message, "group": self.key})
        self.finish(Condition(self, lambda: self.replies), 0)
        self.inside = inside
        return self.replies.pop()

    def gather(self, value: str) -> list[str]:
        if self.size == 1:
            return [value]
        reply = self.ask({"t": "gather", "value": value})
        return [reply["values"][index] for index in reply["index"]]

    # Noticing faults

    def check(self) -> None:
        """Called now and then while the blocking call waits; raises if it never will end."""
        self.started = self.started or time.monotonic() - 0.05
        self.check_calls(self.blocked_in(), self.started, self.limit)

    def check_calls(self, calls: list[Call], since: float | None, limit: float | None) -> None:
        if self.fault is None and self._departed:
            self._check_departed(calls)
        if self.fault is None and since is not None and self._expire(calls, since, limit):
            self.await_verdict()
        if self.fault is not None:
            raise self.error(calls[0] if calls else None)

    def _check_departed(self, calls: list[Call]) -> None:
        for call in calls:
            departed = dict(self._departed)
            if call.lane == -1:
                gone = [peer for peer, counts in departed.items() if counts[0] <= call.number]
            elif call.peer in departed and departed[call.peer][1 + call.sending] <= call.number:
                gone = [call.peer]
            else:
                continue
            if ranks := [self.members[peer] for peer in gone if peer != self.rank]:
                text = (
                    f"{name_ranks(ranks)} closed the communicator or exited, while rank "
                    f"{self.job.rank} waited for more in {self.describe(call)}"
                )
                self.job.report(Fault("lost", ranks, text))
                return

    def _expire(self, calls: list[Call], since: float, limit: float | None) -> bool:
        seconds = self.timeout if limit is None else limit
        if time.monotonic() - since < seconds:
            return False
        wait = self.waiting(calls)
        if wait and not self.expired:
            self.expired = True
            ranks = self.job.beside_hub()
            text = (
                f"rank {self.job.rank} timed out after {seconds:g} s in {wait['text']}, "
                f"and has no answer from the host of {name_ranks(ranks)}"
            )
            question = {"t": "timeout", "wait": wait, "seconds": seconds, "members": self.members}
            self.job.ask_for_verdict(self, question, Fault("timeout", ranks, text))
        return self.expired

    def differs(self, call: Call) -> NoReturn:
        """The ranks' calls differ. The hub collects them, so that every rank can show them all."""
        text = f"{self.describe(call)} on rank {self.job.rank} differs from another rank's call"
        question = {"t": "differs", "lane": call.lane, "number": call.number}
        self.flush()
        if self.board is not None:
            self.job.ask_for_verdict(self, question, Fault("mismatch", self.members, text, True))
        elif not self.await_verdict(5.0):
            self.job.report(Fault("mismatch", self.members, text, True))
        self.await_verdict()
        raise self.error(call)

    def await_verdict(self, seconds: float | None = None) -> bool:
        self.inside = False
        with self.news:
            return self.news.wait_for(lambda: self.fault is not None, seconds)

    def watch(self) -> None:
        """The monitor's regular look, which also minds a thread that is stuck in the library."""
        self.flush()
        call = self.current
        if call is None or not self.inside:
            self._stuck_since = 0.0
            return
        now = time.monotonic()
        if self.fault is None:
            self.started = self.started or now
            self._check_departed(self.blocked_in())
            self._expire([call], self.started, self.limit)
            return
        self._stuck_since = self._stuck_since or now
        self.stuck(now - self._stuck_since)
        # After other faults the peers are alive, and a long transfer may yet end by itself.
        if now - self._stuck_since > (1.0 if self.fault.kind in ("lost", "timeout") else 8.0):
            error = self.error(call)
            dump.say(
                f"anycomm.{type(error).__name__}: {error}\nanycomm: ending rank {self.job.rank}, "
                f"because {self.name} can't be interrupted in {self.describe(call)}"
            )
            dump.write(self.job, "before it was ended")
            os._exit(1)

    def stuck(self, seconds: float) -> None:
        """The communicator is broken, and a thread has been inside its library for this long."""

    # Failing

    def fail(self, fault: Fault, regardless: bool = False) -> None:
        if not regardless and set(fault.ranks).isdisjoint(self.members):
            return
        with self.news:
            if self.fault is not None:
                return
            self.fault = fault
            self.news.notify_all()
        if "ANYCOMM_DUMP" in os.environ and fault.kind != "unavailable":
            dump.write(self.job, f"at this failure: {fault.text.splitlines()[0]}")
        self.broke()

    def broke(self) -> None:
        """The communicator has just become broken."""

    def abort(self, text: str, kind: str = "remote") -> None:
        if self.fault is None:
            self.job.report(Fault(kind, [self.job.rank], text[-MOST_TEXT:]))

    def error(self, call: Call | None = None) -> _errors.CommError:
        fault = self.fault
        assert fault
        self.raised = True
        ranks = [rank for rank, member in enumerate(self.members) if member in fault.ranks]
        text = fault.text
        if call is not None and call.describe(self.members) not in text:
            text += f"\n  seen by rank {self.job.rank} in {self.describe(call)}"
        if ranks and self.members != list(range(self.job.size)):
            text += f"\n  (ranks are the job's; in this communicator, {name_ranks(ranks)} at fault)"
        own = fault.kind == "backend" and fault.ranks == [self.job.rank]
        return (_errors.CommError if own else _ERRORS[fault.kind])(text, ranks)

    def explain(self, error: BaseException, call: Call | None) -> BaseException:
        """What to raise for an exception that cut a call short, and so breaks the communicator."""
        ours = isinstance(error, _errors.CommError)
        if ours and self.fault is not None:
            return error
        where = f"rank {self.job.rank}" + (f" in {self.describe(call)}" if call else "")
        if isinstance(error, _errors.BackendUnavailableError):
            self.abort(str(error), "unavailable")
            return error
        if isinstance(error, MemoryError) or not isinstance(error, Exception):
            self.abort(f"{where} was interrupted:\n{traceback_of(error)}")
            return error
        # A library's error is often the echo of a peer's failure, of which the hub will tell.
        self.flush()
        if self.size == 1 or not self.await_verdict(ECHO_SECONDS):
            self.abort(f"{self.name} failed on {where}:\n{traceback_of(error)}", "backend")
        explained = self.error(call)
        explained.__cause__ = error
        return explained

    def failed(self, error: BaseException, held: Any) -> NoReturn:
        """End the blocking call."""
        self.inside = False
        if self.exposed:
            abandoned.append(held)
        try:
            explained = self.explain(error, self.current)
        finally:
            self.current = self.calls = None
            self.broke()
        raise explained
