"""Runs a test module's function under real launchers, given as command lines.

Where `ranks.run` chooses how the ranks start, here that is the thing under test.
"""

import contextlib
import inspect
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ranks


class Job:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes

    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def wait(self, deadline=120):
        """Each launcher's exit status."""
        limit = time.monotonic() + deadline
        try:
            return [process.wait(limit - time.monotonic()) for process in self.processes]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"no end in {deadline} s\n{self.output()}") from None

    def interrupt(self):
        """Ctrl-C for the first process, once it has printed `waiting`."""
        limit = time.monotonic() + 90
        while "waiting" not in self.output() and time.monotonic() < limit:
            time.sleep(0.02)
        time.sleep(0.7)
        self.processes[0].send_signal(signal.SIGINT)

    def values(self, deadline=120):
        """What the ranks returned, in rank order. Every launcher must end well."""
        assert not any(self.wait(deadline)), self.output()
        files = sorted(self.folder.glob("*.value"), key=lambda file: int(file.stem))
        return [json.loads(file.read_text()) for file in files]


@contextlib.contextmanager
def commands(lines, env=None):
    """Start these command lines together."""
    with tempfile.TemporaryDirectory() as name, ranks.sandbox(env) as environ:
        with open(f"{name}/output", "w") as log:
            processes = [
                subprocess.Popen(
                    ["env", "--default-signal=INT", *map(str, line)],
                    env={**environ, "ANYCOMM_TEST_FOLDER": name},
                    cwd=name,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                for line in lines
            ]
        yield Job(Path(name), processes)


def start(launchers, function, *args, env=None):
    """Each launcher is the words before a Python script's name."""
    call = [__file__, inspect.getfile(function), function.__name__, json.dumps(args)]
    return commands([[*launcher, *call] for launcher in launchers], env)


def values(launchers, function, *args, env=None):
    with start(launchers, function, *args, env=env) as job:
        return job.values()


def python(**variables):
    return ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def attempt(function, *args, **options):
    """The kind, ranks and text of the error that a call raises; None if it raises none."""
    import anycomm

    try:
        function(*args, **options)
    except anycomm.CommError as error:
        return type(error).__name__, list(error.ranks), str(error)
    return None


def together(name, count):
    """A barrier that needs no network, so that a slow rank is not taken for an absent one."""
    folder = Path(os.environ["ANYCOMM_TEST_FOLDER"])
    (folder / f"{os.getpid()}.{name}").touch()
    while len(list(folder.glob(f"*.{name}"))) < count:
        time.sleep(0.02)


def _be_a_rank(file, name, args):
    from anycomm._launch.detect import detect

    rank = detect().rank
    value = runpy.run_path(file)[name](*json.loads(args))
    Path(os.environ["ANYCOMM_TEST_FOLDER"], f"{rank}.value").write_text(json.dumps(value))


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
