"""What the process's own events do to its communicators: exit, an uncaught error, fork, SIGUSR2."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from anycomm._control.faults import Fault
from anycomm._core import clock, progress
from anycomm._errors import CommError, CommTimeoutError, traceback_of
from anycomm._runtime import dump, exit_handlers, exit_status, watchdog
from anycomm._runtime.group import Group
from anycomm._runtime.health import ABORTER
from anycomm._runtime.monitor import jobs
from anycomm._runtime.shutdown import ABORT_SECONDS, Closing, blame

TEARDOWN_SECONDS = 5
"""What a failing rank gets for its libraries to end. MPI would wait there for every other rank."""

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat

_exit_now = os._exit
_in_a_job = False
"""Whether this process has tried to join others."""


@functools.cache
def identity() -> str:
    """Tells this process from every other, on any host."""
    return os.urandom(6).hex()


def install() -> None:
    _install_once()
    exit_handlers.register_last(_after_exit_handlers)


def enter_job() -> None:
    """From now on, other ranks depend on how this process ends."""
    global _in_a_job
    _in_a_job = True
    exit_status.watch()
    if _is_forked():
        os._exit = _exit_forked


@functools.cache
def _install_once() -> None:
    sys.excepthook = functools.partial(_excepthook, sys.excepthook)
    threading.excepthook = _in_one_write()(threading.excepthook)
    os.register_at_fork(after_in_child=_in_child)
    if signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGUSR2, _dump_all)


def _groups() -> list[Group]:
    """The open ones, newest first, which is the same order on every rank."""
    groups = [group for job in jobs for group in list(job.groups.values())]
    return sorted(groups, key=lambda group: -group.id)


# Exit


def _close_all() -> bool:
    """True unless the process must now fail."""
    closings, well = [Closing(group, exiting=True) for group in _groups()], True
    for closing in closings:
        closing.finish_work()
    for closing in closings:
        try:
            closing.end()
        except CommError as error:
            dump.say(f"anycomm.{type(error).__name__} at exit: {error}")
            well &= isinstance(error, CommTimeoutError) and not closing.spoilt
        except BaseException as error:  # such as Ctrl-C
            dump.say(traceback_of(error))
            well = False
    # A thread that leaves a C++ library while Python is ending aborts the process.
    deadline = clock.now() + ABORT_SECONDS
    for thread in threading.enumerate():
        if thread.name == ABORTER:
            thread.join(max(deadline - clock.now(), 0))
    return well


def _after_exit_handlers() -> None:
    if os._exit is _exit_forked and sys._getframe(1).f_back is not None:
        return  # multiprocessing ran the handlers, and is about to give `os._exit` the status
    if status := exit_status.current():
        _blame_all(exit_status.uncaught(), status)
    _end(status)


def _end(status: int) -> None:
    well = _close_all()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if (status or not well) and _in_a_job:
        watchdog.exit_after(TEARDOWN_SECONDS, status or 1)
    exit_handlers.run_deferred()
    if not (well or status):
        _exit_now(1)  # an exit handler has no other way to set the status


def _is_forked() -> bool:
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    multiprocessing = sys.modules.get("multiprocessing")  # some sandboxes show no flags
    return bool(
        flags & _FORKED_WITHOUT_EXEC or (multiprocessing and multiprocessing.parent_process())
    )


def _exit_forked(status: int) -> NoReturn:
    """A forked process ends with `os._exit` even when all is well, and runs no exit handler."""
    try:
        if status == 0 and threading.current_thread() is threading.main_thread():
            _end(0)
    finally:
        _exit_now(status)


# Uncaught errors


def _blame_all(error: BaseException | None, status: int) -> None:
    what = (
        f"raised an exception:\n{traceback_of(error)}" if error else f"exited with status {status}"
    )
    for group in _groups():
        blame(group, what)


def _excepthook(
    previous: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    if not hasattr(sys, "ps1"):  # at a prompt the program goes on
        if isinstance(error, CommError) and jobs:
            dump.attach(jobs[-1], error)
        _blame_all(error, 1)
    with _in_one_write():
        previous(kind, error, traceback)


@contextlib.contextmanager
def _in_one_write() -> Iterator[None]:
    """Python prints a traceback in pieces of lines, which would mix with the other ranks'."""
    stream: Any = sys.stderr
    if not hasattr(stream, "_CHUNK_SIZE") or stream.closed:  # it is no file
        yield
        return
    lines, through, chunk = stream.line_buffering, stream.write_through, stream._CHUNK_SIZE
    stream.reconfigure(line_buffering=False, write_through=False)
    stream._CHUNK_SIZE = 1 << 20
    try:
        yield
    finally:
        stream._CHUNK_SIZE = chunk
        stream.reconfigure(line_buffering=lines, write_through=through)  # which flushes


# Fork and signals


def _in_child() -> None:
    global _in_a_job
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
    _in_a_job, os._exit = False, _exit_now


def _dump_all(signum: int, frame: object) -> None:
    for job in jobs:
        if job.control:
            job.dump_requested = True
        else:
            dump.write(job, "on request")
