"""Runs the chosen cases on each backend, and turns the ranks' replies into results."""

import dataclasses
import importlib.util
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from anycomm._errors import BackendUnavailableError
from anycomm.harness.conformance import _catalog
from anycomm.harness.conformance._catalog import Case
from anycomm.harness.conformance._connection import STARTUP_TIMEOUT, Payload
from anycomm.harness.conformance._processes import Processes, RanksLostError, hang_timeout_for
from anycomm.harness.conformance._results import Result
from anycomm.plugin import BackendInfo
from anycomm.plugin._registry import registry

DEFAULT_TIMEOUT = 30.0
_STARTING = ("starting", "init(", "the import of")
_WORKER = (sys.executable, "-P", "-m", f"{__package__}._worker")


@dataclass(frozen=True)
class Settings:
    ranks: int = 2
    joined: bool = False
    """This process is rank 0 of a launcher's job. The other ranks call `run_nonzero_rank`."""
    device: str | None = None
    arrays: tuple[str, ...] = ()
    """The frameworks to cover; all that are installed if empty."""
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    plugins: tuple[str, ...] = ()
    skips: tuple[tuple[str, str], ...] = ()
    """Patterns, each with its reason."""
    max_failures: int | None = None
    named: bool = True
    """The user asked for these backends, so one that is unavailable is an error."""

    def kinds(self, backends: Sequence[BackendInfo]) -> set[str]:
        """The kinds of device that the run is on."""
        return {(self.device or info.memory[0]).partition(":")[0] for info in backends}

    def frameworks(self, backends: Sequence[BackendInfo]) -> list[str]:
        """The array frameworks that the run covers, NumPy first."""
        kinds = self.kinds(backends)
        found = [
            entry.name
            for entry in registry().arrays
            if entry.info
            and kinds & set(entry.info.memory)
            and all(_installed(name) for name in entry.info.types[:1])
        ]
        return list(self.arrays or dict.fromkeys(["numpy"] * ("cpu" in kinds) + found))

    def rerun(self, backend: str, case: str) -> str:
        words = ["anycomm", "check", "--backend", backend]
        words += [] if self.joined else ["-n", str(self.ranks)]
        words += [word for name in self.plugins for word in ("--plugin", name)]
        words += ["--device", self.device] if self.device else []
        words += ["--array", ",".join(self.arrays)] if self.arrays else []
        words += ["--seed", str(self.seed)] if self.seed else []
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout != DEFAULT_TIMEOUT else []
        words += ["--huge"] * (_catalog.area_of(case) == "huge")
        # With no -n the command would start two ranks of its own.
        launcher = ["mpirun", "-n", str(self.ranks)] if self.joined else []
        return shlex.join([*launcher, *words, "-k", case])


def _installed(type_name: str) -> bool:
    module = type_name.partition(".")[0]
    return module in sys.modules or importlib.util.find_spec(module) is not None


def run_nonzero_rank() -> int:
    """Run the cases as a rank other than 0 under a launcher, and return the exit status.

    They run in a child process, as on rank 0. If this process itself crashed, the launcher would
    end the job before the runner could report which case crashed.
    """
    if subprocess.call([*_WORKER, "--introduce"], close_fds=False) == 0:
        return 0
    time.sleep(5)
    return 1


class Runner:
    """Runs cases on one set of ranks, restarted after a hang or crash. Use it in a `with` block."""

    def __init__(self, backends: Sequence[BackendInfo], settings: Settings) -> None:
        self.settings = settings
        self._backends = backends
        self._frameworks = settings.frameworks(backends)
        self.cases = _catalog.cases(self._frameworks)
        self._user_skips = {
            case.id: reason
            for pattern, reason in reversed(settings.skips)
            for case in _catalog.matching(pattern, self.cases)
        }
        self._processes: Processes | None = None
        self._job_ended: str | None = None
        self._started: set[str] = set()
        self._skip_remaining: dict[str, str] = {}
        self._failures: dict[str, int] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.settings.joined and not (self._processes or self._job_ended):
            self._start()  # the other ranks are waiting, although no case has needed them
        if kind in (None, BackendUnavailableError):
            self.shutdown()
        elif self._processes:
            self._processes.kill()

    def shutdown(self) -> str:
        """Close the remaining communicators and stop the ranks. Returns the error text, if any."""
        if self._processes is None:
            return ""
        try:
            fault = _failure_text(self._call_workers("close", [None, False, True]))
        except RanksLostError as error:
            return str(error)
        self._processes.shutdown()
        self._processes = None
        return fault

    def applicable(self, *, huge: bool) -> list[Case]:
        """The cases of a whole run."""
        device = self.settings.kinds(self._backends) != {"cpu"}
        cases = [case for case in self.cases if device or not case.rule.device]
        return [case for case in cases if huge or _catalog.area_of(case.id) != "huge"]

    def results(self, backend: str, cases: Sequence[Case]) -> Iterator[Result]:
        runnable = [case for case in cases if not self.reason_to_skip(backend, case)]
        closing = [case for case in runnable if not case.rule.kills][-1:]
        for case in cases:
            yield self.run(backend, case, last=case in closing)

    def run(self, backend: str, case: Case, *, last: bool = False) -> Result:
        """With `last`, closing the backend's communicators is part of the case."""
        result = Result(backend, case.id, "passed")
        if reason := self.reason_to_skip(backend, case):
            return dataclasses.replace(result, status="skipped", message=reason)
        began = time.monotonic()
        try:
            if case.rule.kills and self._processes and self._processes.mpi:
                self.shutdown()
            processes = self._processes or self._start(mpirun=not case.rule.kills)
            began = time.monotonic()
            replies = self._call_workers("run", backend, case.id)
            self._started.add(backend)
            if not _failure_text(replies) and not case.rule.kills:
                replies = self._close_after(case, replies, last)
            if message := _failure_text(replies):
                message += processes.printed()
            if case.rule.kills:
                processes.kill()
                self._processes = None
            elif message:
                self._call_workers("abandon", f"{case.id} failed")
        except RanksLostError as error:
            replies = [error.replies.get(rank) or {} for rank in range(self.settings.ranks)]
            message = "\n".join(filter(None, [_failure_text(replies, secondary=False), str(error)]))
            # Skip the rest of a backend that can't start, or each case would wait out the timeout.
            started = backend in self._started or not error.step.startswith(_STARTING)
            replies[0] = {**replies[0], "started": started}
            if self.settings.joined:
                self._job_ended = f"not run: the job ended in {case.id} on {backend}"
        result = dataclasses.replace(result, seconds=time.monotonic() - began)
        if reason := next(filter(None, (reply.get("unavailable") for reply in replies)), None):
            if self.settings.named:
                raise BackendUnavailableError(reason)
            self._skip_remaining[backend] = reason
        reason = reason or next(filter(None, (reply.get("skipped") for reply in replies)), None)
        if backend in self._skip_remaining or (reason and not message):
            return dataclasses.replace(result, status="skipped", message=reason or "")
        if not message:
            return result
        self._failures[backend] = count = self._failures.get(backend, 0) + 1
        if count == self.settings.max_failures:
            self._skip_remaining[backend] = f"not run: stopped after {count} failed"
        elif any(reply.get("started") is False for reply in replies):
            self._skip_remaining[backend] = f"not run: init failed in {case.id}"
        rerun = self.settings.rerun(backend, case.id)
        return dataclasses.replace(result, status="failed", message=message, rerun=rerun)

    def _close_after(self, case: Case, replies: list[Payload], last: bool) -> list[Payload]:
        """Close what the next case can't use. Gives the replies that count."""
        ended = case.rule.ends_comm and not all(reply.get("skipped") for reply in replies)
        if not (last or ended):
            return replies
        # A failure breaks every communicator in the process, so all are built anew.
        everything = last or _catalog.area_of(case.id) == "failure"
        checks = [None, False, True] if everything else [case.rule.check]
        closed = self._call_workers("close", checks)
        return closed if _failure_text(closed) else replies

    def reason_to_skip(self, backend: str, case: Case) -> str | None:
        if case.id in self._user_skips:
            return self._user_skips[case.id]
        if self.settings.ranks < case.rule.ranks:
            return f"needs {case.rule.ranks} ranks"
        if case.rule.kills and (self.settings.joined or registry().backend(backend).needs_mpirun):
            return "a launcher ends the job when a rank is killed"
        return self._job_ended or self._skip_remaining.get(backend)

    def _start(self, mpirun: bool = True) -> Processes:
        settings = self.settings
        argv = [*_WORKER, *["--introduce"] * (settings.joined and settings.ranks > 1)]
        mpi = mpirun and any(info.needs_mpirun for info in self._backends)
        self._processes = Processes(argv, settings.ranks, mpi=mpi, joined=settings.joined)
        request = {**dataclasses.asdict(settings), "frameworks": self._frameworks}
        self._request(request, STARTUP_TIMEOUT)
        return self._processes

    def _call_workers(self, do: str, *arguments: Any) -> list[Payload]:
        return self._request({"do": do, "with": arguments}, hang_timeout_for(self.settings.timeout))

    def _request(self, request: Payload, hang_timeout: float) -> list[Payload]:
        assert self._processes
        try:
            return self._processes.request(request, hang_timeout)
        except RanksLostError:
            self._processes = None
            raise


def _failure_text(replies: Sequence[Payload], *, secondary: bool = True) -> str:
    """The failures of the first few ranks. Secondary errors show only if there is no other."""
    ranked = list(enumerate(replies))
    found = [(rank, reply["failure"]) for rank, reply in ranked if reply.get("failure")]
    raised = [(rank, reply) for rank, reply in ranked if "raised" in reply]
    found += [(rank, reply["raised"]) for rank, reply in raised if not reply["secondary"]]
    if secondary and not found:
        found = [(rank, reply["raised"]) for rank, reply in raised]
    alike: dict[str, list[str]] = {}
    for rank, text in found:
        alike.setdefault(text, []).append(str(rank))
    lines = [f"{_ranks(ranks)}: {text}" for text, ranks in list(alike.items())[:3]]
    if others := [rank for ranks in list(alike.values())[3:] for rank in ranks]:
        lines.append(f"and on {_ranks(others)}")
    return "\n".join(lines)


def _ranks(ranks: Sequence[str]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
