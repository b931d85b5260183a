"""Runs a test module's functions in processes that are started one by one, with no launcher.

with apart.processes() as start:
    first = start(member, address, 0)
    assert first.value() == ...
"""

import contextlib
import faulthandler
import inspect
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ranks

DEADLINE = 90


class Process:
    def __init__(self, stem, popen):
        self.stem, self.popen, self.pid = stem, popen, popen.pid

    def output(self):
        return self.stem.with_suffix(".log").read_text(errors="replace")

    def wait(self, deadline=DEADLINE):
        try:
            return self.popen.wait(deadline)
        except subprocess.TimeoutExpired:
            self.popen.send_signal(ranks.SHOW_STACKS)
            time.sleep(0.5)
            raise AssertionError(f"process {self.stem.name} did not end in {deadline} s") from None

    def value(self, deadline=DEADLINE):
        """What the function returned. The process must end well."""
        assert self.wait(deadline) == 0, self.output()
        return pickle.loads(self.stem.with_suffix(".value").read_bytes())


@contextlib.contextmanager
def processes(env=None):
    """Gives `start(function, *args, env=None, within=())`. `start.folder` holds the marks."""
    started = []
    with tempfile.TemporaryDirectory() as name, ranks.sandbox(env) as environ:

        def start(function, *args, env=None, within=()):
            stem = Path(name, str(len(started)))
            call = (inspect.getfile(function), function.__name__, args)
            stem.with_suffix(".call").write_bytes(pickle.dumps(call))
            with open(stem.with_suffix(".log"), "w") as log:
                popen = subprocess.Popen(
                    [*map(str, within), sys.executable, __file__, stem],
                    env={**environ, "ANYCOMM_TEST_FOLDER": name, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            started.append(Process(stem, popen))
            return started[-1]

        start.folder = name
        try:
            yield start
        finally:  # pytest shows this with any failure
            print(*(f"--- process {p.stem.name}\n{p.output()}" for p in started), sep="\n")


def mark(name, folder=None):
    Path(folder or os.environ["ANYCOMM_TEST_FOLDER"], f"{name}.mark").touch()


def is_marked(name, folder=None):
    return Path(folder or os.environ["ANYCOMM_TEST_FOLDER"], f"{name}.mark").exists()


def until(condition, what):
    limit = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < limit, f"waited {DEADLINE} s for {what}"
        time.sleep(0.005)


def await_mark(name, folder=None):
    until(lambda: is_marked(name, folder), f"the mark {name!r}")


def await_newcomer(comm):
    until(lambda: comm._lifecycle.group.newcomers_wait, "a newcomer")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run(stem):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    faulthandler.register(ranks.SHOW_STACKS, 2)
    file, name, args = pickle.loads(stem.with_suffix(".call").read_bytes())
    value = runpy.run_path(file)[name](*args)
    stem.with_suffix(".value").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
