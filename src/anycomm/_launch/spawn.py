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
from typing import IO, Any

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


class Ranks:
    """A running job. Each process leads a session, which holds whatever it starts."""

    def __init__(self, mpi: bool) -> None:
        self._mpi = mpi
        self._processes: list[subprocess.Popen[bytes]] = []
        self._statuses: dict[int, int] = {}
        self._failure = 0
        self._limit = math.inf
        self._result: int | None = None
        self.notes: list[str] = []
        """What happened that the ranks could not report themselves."""
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def _add(self, argv: Sequence[str], env: dict[str, str], out: Output, err: Output) -> None:
        stdin = subprocess.DEVNULL if self._processes else None
        process = subprocess.Popen(
            argv, env=env, stdin=stdin, stdout=out, stderr=err, start_new_session=True
        )
        self._processes.append(process)
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % process.pid)

    def poll(self) -> int | None:
        """The status of the first rank to fail, or 0; None while the job runs."""
        if self._result is not None:
            return self._result
        self._collect()
        running = [str(r) for r in range(len(self._processes)) if r not in self._statuses]
        if running and time.monotonic() < self._limit:
            return None
        if running and not self._mpi:
            self.notes.append(f"ended rank{'s' * (len(running) > 1)} {', '.join(running)}")
        self.kill()
        return self._result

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
        self._collect()
        finished = len(self._statuses) == len(self._processes)
        reaper.end({process.pid for process in self._processes})
        self._result = self._failure or (0 if finished else 128 + signal.SIGTERM)
        self._reaper.kill()
        self._reaper.communicate()
        for process in self._processes:
            process.wait()

    def _collect(self) -> None:
        for rank, process in enumerate(self._processes):
            if rank in self._statuses:
                continue
            # Leave it as a zombie, so that no other process can reuse its session id.
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is None:
                continue
            status = ended.si_status
            if ended.si_code != os.CLD_EXITED:
                who = "mpirun" if self._mpi else f"rank {rank}"
                if self._failure != 128 + status:
                    self.notes.append(f"{who} died of signal {status} ({signal.strsignal(status)})")
                status += 128
            self._statuses[rank] = status
            if status and not self._failure:
                self._failure, self._limit = status, time.monotonic() + GRACE

    def first_failure(self) -> str:
        """Which rank failed first, in words. Empty if none did, or if mpirun has reported it."""
        failed = [item for item in self._statuses.items() if 0 < item[1] == self._failure < 128]
        if self._mpi or not failed:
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
) -> Ranks:
    """Start `argv` n times. `env` is laid over this process's environment."""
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
    ranks = Ranks(mpi)
    try:
        for line, variables in launches:
            ranks._add(line, variables, stdout, stderr)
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
) -> int:
    """Run a job to its end, passing signals on to it. Gives its exit status."""
    ranks = start(argv, n, mpi=mpi, env=env)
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
