"""How communicators end: by `close`, by an exception, at exit, and in a forked child."""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
from types import TracebackType

from anycomm._control.faults import Fault
from anycomm._core import progress
from anycomm._core.health import State
from anycomm._errors import CommError, CommTimeoutError, traceback_of
from anycomm._runtime import dump
from anycomm._runtime.group import Group
from anycomm._runtime.monitor import jobs

ABORT_SECONDS = 5.0


@functools.cache
def identity() -> str:
    """Tells this process from every other, on any host."""
    return os.urandom(6).hex()


def _groups() -> list[Group]:
    """The open ones, newest first, which is the same order on every rank."""
    groups = [group for job in jobs for group in list(job.groups.values())]
    return sorted(groups, key=lambda group: -group.id)


def _announce(group: Group) -> None:
    """Say how far this rank got, so that no peer waits for more."""
    if not group.closing and group.state == State.OPEN and group.size > 1:
        group.executor.checker.flush()
        counts = {"collectives": group.collectives, "messages": group.executor.log.message_counts()}
        group.job.send({"t": "closing", "group": group.key, "rank": group.rank, **counts})
    group.closing = True


def close(group: Group, timeout: float | None) -> None:
    if group.state == State.CLOSED:
        return
    known = group.raised
    failure: BaseException | None = None
    settled = False
    if group.state == State.OPEN:
        for request in group.executor.unfinished():
            if request.blocking and (calls := request.calls()):
                raise RuntimeError(
                    f"another thread is in {group.describe(calls[0])}; close once it has returned"
                )
        try:
            with group.begin("close", timeout) as procedure:
                _announce(group)
                group.executor.drain(group.timeout if timeout is None else timeout)
                if group.size > 1:
                    group.ask({"t": "closed"})
                with procedure.exclusive(), procedure.in_library():
                    settled = True
                    for driver in group.drivers:
                        driver.end(orderly=True)
        except BaseException as error:
            failure = error
    if group.state != State.OPEN:
        reported = group.error()
        group.await_release(ABORT_SECONDS)
        fault = group.fault
        assert fault
        # A peer's failure is not this rank's to raise, unless it leaves this rank's calls in doubt.
        blameless = fault.ranks != [group.job.rank] or fault.kind != "remote"
        doubt = group.dropped_work or (fault.unsettled and blameless)
        if not settled and isinstance(failure, CommError) and not (doubt or group.expired):
            failure = None
        elif not settled and failure is None and doubt and not known:
            failure = reported
    group.set_closed(Fault("closed", [], "this communicator is closed"))
    group.job.remove(group)
    if failure is not None:
        raise failure


def _blame(group: Group, error: BaseException) -> None:
    group.abort(f"rank {group.job.rank} raised an exception:\n{traceback_of(error)}")
    group.raised = True


def leave(group: Group, error: BaseException | None) -> None:
    """The end of a `with` block."""
    quiet = isinstance(error, SystemExit) and not error.code
    if error is not None and not quiet and not isinstance(error, GeneratorExit):
        if isinstance(error, CommError) and group.state == State.BROKEN:
            dump.attach(group.job, error)
        _blame(group, error)
    close(group, None)


def _at_exit() -> None:
    groups = _groups()
    for group in groups:
        _announce(group)
    failed = False
    for group in groups:
        try:
            close(group, None)
        except (CommError, RuntimeError) as error:
            dump.say(f"anycomm.{type(error).__name__} at exit: {error}")
            # A peer that is merely slow to finish has spoilt nothing of this rank's.
            failed |= not isinstance(error, CommTimeoutError) or group.dropped_work
    if failed:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)  # an exit handler has no other way to set the status


def _in_child() -> None:
    for group in _groups():
        text = "this communicator belongs to the parent process; a forked child can't use it"
        group.set_closed(Fault("closed", [], text), inherited=True)
        group.news = threading.Condition()  # another thread may have held the parent's
        # Destructors here would close the parent's connections, or join threads that are gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    for job in jobs:
        job.forget()
    jobs.clear()
    identity.cache_clear()
    progress.forget()


def _dump_all(signum: int, frame: object) -> None:
    for job in jobs:
        if job.control:
            job.dump_requested = True
        else:
            dump.write(job, "on request")


@functools.cache
def install() -> None:
    previous = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not hasattr(sys, "ps1"):  # at a prompt the program goes on
            if isinstance(error, CommError) and jobs:
                dump.attach(jobs[-1], error)
            for group in _groups():
                _blame(group, error)
        previous(kind, error, traceback)

    sys.excepthook = excepthook
    os.register_at_fork(after_in_child=_in_child)
    if signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGUSR2, _dump_all)


def close_at_exit() -> None:
    """Registered anew for each backend, so that it runs before that library's own handlers."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
