"""Starts a job's ranks on this host, and sees to it that none outlives it."""

import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from anycomm._errors import BackendUnavailableError
from anycomm._launch import reaper
from anycomm._launch.detect import is_launcher_variable

Output = IO[Any] | int | None

GRACE = 10.0
"""The seconds that the other ranks get to report, once one has failed."""

_GRACE_AFTER_SIGNAL = 3.0
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl": "^tcp",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
}


class Command(NamedTuple):
    """How to start one process."""

    argv: Sequence[str]
    env: dict[str, str]
    stdout: Output
    stderr: Output


def ending(status: int, killed: bool) -> str:
    """Completes "rank 3 ...". The status is as a shell gives it."""
    if killed:
        return f"died of signal {status - 128} ({signal.strsignal(status - 128)})"
    return f"exited with status {status}"


class Ranks:
    """A running job. Each process leads a session, which holds whatever it starts."""

    def __init__(self, mpi: bool) -> None:
        self.under_mpirun = mpi
        self._processes: list[subprocess.Popen[bytes]] = []
        self._statuses: dict[int, int] = {}
        self._failure = 0
        self._limit = math.inf
        self._result: int | None = None
        self.notes: list[str] = []
        """What happened that the ranks could not report themselves."""
        self.failures: dict[int, str] = {}
        """How each rank that has failed ended, the earliest first."""
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def add(self, command: Command) -> None:
        self._processes.append(self._start(len(self._processes), command))

    def _start(self, rank: int, command: Command) -> "subprocess.Popen[bytes]":
        argv, env, out, err = command
        stdin = subprocess.DEVNULL if rank else None
        process = subprocess.Popen(
            argv, env=env, stdin=stdin, stdout=out, stderr=err, start_new_session=True
        )
        self._tell_reaper(process.pid)
        return process

    def _tell_reaper(self, session: int) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % session)

    def _replace(self, rank: int, command: Command) -> None:
        """Start another process for a rank that has ended, and end what the old one left."""
        old = self._processes[rank]
        reaper.end({old.pid})
        self._processes[rank] = self._start(rank, command)
        del self._statuses[rank]
        self._tell_reaper(-old.pid)
        old.wait()

    def poll(self) -> int | None:
        """The status of the first rank to fail, or 0; None while the job runs."""
        if self._result is not None:
            return self._result
        self._collect()
        running = [rank for rank in range(len(self._processes)) if rank not in self._statuses]
        if running and time.monotonic() < self._limit:
            return None
        if running and not self.under_mpirun:
            self._note_ending(running)
        self.kill()
        return self._result

    def _note_ending(self, ranks: list[int]) -> None:
        self.notes.append(f"ended rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}")

    def wait(self, timeout: float | None = None) -> int:
        """Like `poll`, once the job has ended. Raises `subprocess.TimeoutExpired`."""
        began = time.monotonic()
        while (status := self.poll()) is None:
            spent = time.monotonic() - began
            if timeout is not None and spent >= timeout:
                raise subprocess.TimeoutExpired(self._processes[0].args, timeout)
            time.sleep(min(0.002 + spent / 100, 0.05))
        return status

    def interrupt(self, number: int) -> None:
        """Pass a signal on, and end the job soon after; at once if it is the second."""
        again = self._failure == 128 + number
        self._failure = 128 + number
        self._limit = 0 if again else min(self._limit, time.monotonic() + _GRACE_AFTER_SIGNAL)
        for process in self._processes if self._result is None else ():
            with contextlib.suppress(OSError):
                os.killpg(process.pid, number)

    def forward(self, number: int) -> None:
        """Pass on a signal that is not meant to end the job."""
        for process in self._processes if self._result is None else ():
            os.kill(process.pid, number)

    def suspend(self, number: int) -> None:
        """Ctrl-Z: stop the job and this process, until the shell continues this one."""
        for action in (signal.SIGSTOP, signal.SIGCONT):
            for pid in reaper.live_processes({process.pid for process in self._processes}):
                with contextlib.suppress(OSError):
                    os.kill(pid, action)
            if action == signal.SIGSTOP:
                os.kill(os.getpid(), action)

    def kill(self) -> None:
        """End every process of the job. May be repeated."""
        if self._result is not None:
            return
        self._limit = 0
        try:
            self._collect()
            finished = len(self._statuses) == len(self._processes)
            reaper.end({process.pid for process in self._processes})
        except BaseException:  # such as a second Ctrl-C
            reaper.end({process.pid for process in self._processes}, numbers=[signal.SIGKILL])
            finished = False
            raise
        finally:
            self._result = self._exit_status(finished)
            self._reaper.kill()
            self._reaper.communicate()
            for process in self._processes:
                process.wait()

    def _exit_status(self, finished: bool) -> int:
        return self._failure or (0 if finished else 128 + signal.SIGTERM)

    def _collect(self) -> None:
        for rank, process in enumerate(self._processes):
            if rank in self._statuses:
                continue
            # Leave it as a zombie, so that no other process can reuse its session id.
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is None:
                continue
            killed = ended.si_code != os.CLD_EXITED
            status = self._statuses[rank] = ended.si_status + 128 * killed
            self._ended(rank, status, killed)

    def _ended(self, rank: int, status: int, killed: bool) -> None:
        who = "mpirun" if self.under_mpirun else f"rank {rank}"
        if status:
            self.failures[rank] = f"{who} {ending(status, killed)}"
        if killed and self._failure != status:
            self.notes.append(self.failures[rank])
        if status and not self._failure:
            self._failure, self._limit = status, time.monotonic() + GRACE

    def first_failure(self) -> str:
        """Which rank failed first, in words. Empty if none did, or if mpirun has reported it."""
        failed = [item for item in self._statuses.items() if 0 < item[1] == self._failure < 128]
        if self.under_mpirun or not failed:
            return ""
        return "rank {} exited with status {}".format(*failed[0])


def start(
    argv: Sequence[str],
    n: int,
    *,
    mpi: bool,
    env: Mapping[str, str] | None = None,
    stdout: Output = None,
    stderr: Output = None,
    ranks: Ranks | None = None,
) -> Ranks:
    """Start `argv` n times, in `ranks` if given. `env` is laid over this process's environment."""
    if n < 1:
        raise ValueError(f"a job needs at least one rank, not {n}")
    environ = _environment(n, env or {})
    if mpi:
        command = mpirun(n)
        environ["PATH"] = os.pathsep.join([os.path.dirname(command[0]), *os.get_exec_path(environ)])
        launches = [([*command, *argv], environ)]
    else:
        environ |= {"WORLD_SIZE": str(n), "LOCAL_WORLD_SIZE": str(n)}
        launches = [([*argv], {**environ, "RANK": f"{r}", "LOCAL_RANK": f"{r}"}) for r in range(n)]
    ranks = ranks or Ranks(mpi)
    try:
        for line, variables in launches:
            ranks.add(Command(line, variables, stdout, stderr))
    except BaseException:
        ranks.kill()
        raise
    return ranks


def run(
    argv: Sequence[str],
    n: int,
    *,
    mpi: bool,
    env: Mapping[str, str] | None = None,
    name_failure: bool = False,
    ranks: Ranks | None = None,
) -> int:
    """Run a job to its end, passing signals on to it. Gives its exit status."""
    ranks = start(argv, n, mpi=mpi, env=env, ranks=ranks)
    try:
        with _signals_go_to(ranks):
            status = ranks.wait()
    finally:
        ranks.kill()
    first = [ranks.first_failure()] if name_failure or ranks.notes else []
    if notes := [note for note in first + ranks.notes if note]:
        print(f"anycomm: {'; '.join(notes)}", file=sys.stderr)
    return status


def find_mpirun() -> str | None:
    """This environment's own comes first, active or not: it matches the library mpi4py loads."""
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = (shutil.which(name, path=path) for path in folders for name in ("mpirun", "mpiexec"))
    return next(filter(None, found), None)


def mpirun(n: int) -> list[str]:
    """The mpirun command that starts n ranks on this host, even if it has fewer cores."""
    program = find_mpirun()
    if program is None:
        raise BackendUnavailableError(
            "there is no mpirun on PATH; load your cluster's MPI, or pip install 'anycomm[openmpi]'"
        )
    version = subprocess.run(
        [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    ).stdout
    flags = []
    if "Open MPI" in version or "OpenRTE" in version:
        flags = ["--host", f"localhost:{n}", "--oversubscribe", "--bind-to", "none"]
        flags += ["--allow-run-as-root"] * (os.geteuid() == 0)
    elif "HYDRA" in version:
        flags = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    return [program, *flags, "-n", str(n)]


def _environment(n: int, extra: Mapping[str, str]) -> dict[str, str]:
    threads = max(1, len(os.sched_getaffinity(0)) // n)
    given = {**os.environ, **extra}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        **_LOOPBACK,
        "OMP_NUM_THREADS": str(threads),
        **{name: value for name, value in given.items() if not is_launcher_variable(name)},
        "ANYCOMM_JOB": os.urandom(16).hex(),
        "MASTER_ADDR": "127.0.0.1",  # for the program's own libraries
        "MASTER_PORT": str(port),
    }


@contextlib.contextmanager
def _signals_go_to(ranks: Ranks) -> Iterator[None]:
    actions = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), ranks.interrupt)
    actions |= dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT), ranks.forward)
    actions[signal.SIGTSTP] = ranks.suspend
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in actions:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                previous[number] = signal.signal(number, lambda n, _: actions[signal.Signals(n)](n))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
