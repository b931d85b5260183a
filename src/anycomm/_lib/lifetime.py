"""How communicators end: by `close`, by an exception, at exit, and in a forked child."""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import sys
import time
from types import TracebackType

from anycomm._control.faults import Fault
from anycomm._errors import CommError, CommTimeoutError
from anycomm._lib.engine import Engine
from anycomm._lib.group import traceback_of
from anycomm._lib.progress import progress
from anycomm._runtime import dump
from anycomm._runtime.monitor import jobs

ABORT_SECONDS = 5.0


@functools.cache
def identity() -> str:
    """Tells this process from every other, on any host."""
    return os.urandom(6).hex()


def _engines() -> list[Engine]:
    """The open ones, newest first, which is the same order on every rank."""
    groups = [group for job in jobs for group in list(job.groups.values())]
    return sorted((g for g in groups if isinstance(g, Engine)), key=lambda engine: -engine.id)


def _announce(engine: Engine) -> None:
    """Say how far this rank got, so that no peer waits for more."""
    if not engine.closing and engine.fault is None and engine.size > 1:
        engine.flush()
        counts = {"collectives": engine.collectives, "messages": engine.message_counts()}
        engine.job.send({"t": "closing", "group": engine.key, "rank": engine.rank, **counts})
    engine.closing = True


def close(engine: Engine, timeout: float | None) -> None:
    if engine.fault is not None and engine.fault.kind == "closed":
        return
    if engine.fault is None:
        engine.ready()
    known = engine.raised
    failure: BaseException | None = None
    settled = False
    if engine.fault is None:
        try:
            engine.enter(engine.aside("close"), timeout)
            engine.started = time.monotonic()
            _announce(engine)
            engine.drain(engine.timeout if timeout is None else timeout)
            if engine.size > 1:
                engine.ask({"t": "closed"})
            settled = engine.inside = True
            with engine.lock:
                links, engine.links = engine.links, []
                for link in links:
                    link.end(orderly=True)
        except BaseException as error:
            engine.inside = False
            failure = engine.explain(error, engine.current)
        engine.current, engine.inside = None, False
    with engine.lock:
        engine.broke()
    fault = engine.fault
    if fault is not None and not settled:
        # A peer's failure is not this rank's to raise, unless it leaves this rank's calls in doubt.
        blameless = fault.ranks != [engine.job.rank] or fault.kind != "remote"
        doubt = engine.dropped_work or (fault.unsettled and blameless)
        if isinstance(failure, CommError) and not (doubt or engine.expired):
            failure = None
        elif failure is None and doubt and not known:
            failure = engine.error()
    _dispose(engine)
    if failure is not None:
        raise failure


def _dispose(engine: Engine) -> None:
    if engine.aborter:
        with contextlib.suppress(RuntimeError):  # it ran on this thread
            engine.aborter.join(ABORT_SECONDS)
    engine.fault = Fault("closed", [], "this communicator is closed")
    engine.connect(None, None)
    engine.links, engine.board, engine.last_collective = [], None, None
    engine.job.remove(engine)


def _blame(engine: Engine, error: BaseException) -> None:
    engine.abort(f"rank {engine.job.rank} raised an exception:\n{traceback_of(error)}")
    engine.raised = True


def leave(engine: Engine, error: BaseException | None) -> None:
    """The end of a `with` block."""
    quiet = isinstance(error, SystemExit) and not error.code
    if error is not None and not quiet and not isinstance(error, GeneratorExit):
        if isinstance(error, CommError) and engine.fault and engine.fault.kind != "closed":
            dump.attach(engine.job, error)
        _blame(engine, error)
    close(engine, None)


def _at_exit() -> None:
    engines = _engines()
    for engine in engines:
        _announce(engine)
    failed = False
    for engine in engines:
        try:
            close(engine, None)
        except (CommError, RuntimeError) as error:
            dump.say(f"anycomm.{type(error).__name__} at exit: {error}")
            # A peer that is merely slow to finish has spoilt nothing of this rank's.
            failed |= not isinstance(error, CommTimeoutError) or engine.dropped_work
    if failed:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)  # an exit handler has no other way to set the status


def _in_child() -> None:
    for engine in _engines():
        engine.disown()
        # Destructors here would close the parent's connections, or join threads that are gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    for job in jobs:
        job.forget()
    jobs.clear()
    identity.cache_clear()
    progress.__init__()  # type: ignore[misc]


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
            for engine in _engines():
                _blame(engine, error)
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
