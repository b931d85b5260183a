"""`spawn`, from pytest, from a script and from a notebook."""

import dataclasses
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import anycomm
import apart
import ranks


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    with ranks.sandbox() as environ:
        for name in ("ANYCOMM_TEST_TAG", "PATH"):
            monkeypatch.setenv(name, environ[name])
        yield


@dataclasses.dataclass
class Report:
    rank: int
    total: list


def reporting(comm, scale):
    return Report(comm.rank, comm.all_reduce(np.full(2, scale * comm.rank)).tolist())


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_a_test_modules_function_and_classes_reach_the_ranks(backend, monkeypatch):
    monkeypatch.setenv("RANK", "5")  # as in another job
    results = anycomm.spawn(reporting, 3, [10], backend=backend, timeout=60)
    assert results == [Report(rank, [30, 30]) for rank in range(3)]


def test_a_lambda_with_a_closure_and_large_results():
    block = np.arange(1 << 20)
    results = anycomm.spawn(lambda comm: (block * comm.rank, comm.backend), 2, check=False)
    assert [(int(array[-1]), name) for array, name in results] == [(0, "shm"), (2**20 - 1, "shm")]


def failing(comm, how):
    if comm.rank == 0:
        comm.all_reduce(np.ones(1))
    elif comm.rank == 1:
        time.sleep(1000 * (how == "raises"))
        comm.all_reduce(np.ones(1))
    elif how == "raises":
        raise KeyError("no such layer")
    elif how == "differs":
        comm.barrier()
    elif how == "dies":
        apart.die()
    elif how == "vanishes":
        os._exit(0)
    else:
        comm.all_reduce(np.ones(1))
        return (each for each in ())


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raises", anycomm.RemoteError, 'raise KeyError("no such layer")'),
        ("differs", anycomm.MismatchError, "rank 2 barrier() at test_spawn.py"),
        ("dies", anycomm.PeerLostError, "rank 2 died of signal 9"),
        ("vanishes", anycomm.PeerLostError, "rank 2 died, or left without closing"),
        ("returns too much", anycomm.RemoteError, "can't pickle what the function returned"),
    ],
)
def test_a_failure_names_its_first_cause(how, kind, words):
    with pytest.raises(kind) as raised:
        anycomm.spawn(failing, 3, (how,), timeout=60)
    assert words in str(raised.value) and raised.value.ranks == (2,)
    assert how != "raises" or type(raised.value.__cause__) is KeyError


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((None, 2), {}, TypeError, "function takes"),
        ((print, 0), {}, ValueError, "n must be"),
        ((print, 2, 5), {}, TypeError, "args is a tuple"),
        ((print, 2, "ab"), {}, TypeError, "args is a tuple"),
        ((print, 2, [(each for each in ())]), {}, TypeError, "spawn can't pickle"),
        ((print, 2), {"timeout": -1}, ValueError, "timeout"),
        ((print, 2), {"backend": "pigeons"}, anycomm.BackendUnavailableError, "pigeons"),
    ],
)
def test_a_bad_argument_is_refused_before_any_process_starts(
    arguments, options, error, words, monkeypatch
):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(error, match=words):
        anycomm.spawn(*arguments, **options)


SCRIPT = """
import sys, anycomm, neighbour
class Own(Exception): pass
print(anycomm.spawn(lambda comm: neighbour.double(comm.rank) + len(sys.argv), 2))
print(isinstance(anycomm.spawn(lambda comm: Own(), 1)[0], Own))
"""


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("def double(x): return 2 * x")
    result = ranks.command([sys.executable, tmp_path / "script.py", "word"])
    assert (result.stdout, result.stderr) == ("[2, 4]\nTrue\n", "")


def stubborn(comm):
    signal.signal(signal.SIGTERM, signal.SIG_IGN if comm.rank else signal.SIG_DFL)
    subprocess.Popen(["sleep", "1000"])
    comm.barrier()
    apart.mark("running")
    time.sleep(1000)


def interrupted():
    try:
        anycomm.spawn(stubborn, 2)
    except KeyboardInterrupt:
        tag = os.environ["ANYCOMM_TEST_TAG"]
        apart.until(lambda: ranks.tagged(tag) == [os.getpid()], "the ranks to be gone")
        return "interrupted"


@pytest.mark.parametrize("numbers", [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGKILL]])
def test_ctrl_c_or_a_kill_leaves_no_process(numbers):
    with apart.processes() as start:
        parent = start(interrupted)
        apart.await_mark("running", start.folder)
        for number in numbers:
            os.kill(parent.pid, number)
            time.sleep(0.3)
        assert parent.wait() == -9 if signal.SIGKILL in numbers else parent.value() == "interrupted"


CELLS = [
    "import time, numpy as np, anycomm\nscale = 3",
    "def work(comm):\n    return int(comm.all_reduce(np.array(scale * comm.rank)))",
    "print(anycomm.spawn(work, 3))",
    "def broken(comm):\n    return 1 / comm.rank\nanycomm.spawn(broken, 2)",
    "anycomm.spawn(lambda comm: print('asleep', flush=True) or time.sleep(1000), 2)",
    "print(anycomm.spawn(lambda comm: comm.size, 2))",
]


def in_a_kernel():
    from jupyter_client import KernelManager

    folder, tag = os.environ["ANYCOMM_TEST_FOLDER"], os.environ["ANYCOMM_TEST_TAG"]
    manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
    environ = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    manager.start_kernel(env={**environ, "IPYTHONDIR": folder})
    client, outputs = manager.blocking_client(), []

    def note(message):
        content = message["content"]
        outputs[-1] += (
            content.get("text", "") + content.get("ename", "") + content.get("evalue", "")
        )
        if "asleep" in content.get("text", "") and outputs[-1].count("asleep") == 2:
            manager.interrupt_kernel()

    try:
        client.wait_for_ready(60)
        before = set(ranks.tagged(tag))
        for cell in CELLS:
            outputs.append("")
            client.execute_interactive(cell, output_hook=note, timeout=60, stop_on_error=False)
            apart.until(lambda: set(ranks.tagged(tag)) == before, "the ranks to be gone")
    finally:
        manager.shutdown_kernel(now=True)
    return outputs


@pytest.mark.slow
def test_in_a_real_jupyter_kernel():
    with apart.processes() as start:
        _, _, result, failure, interruption, after = start(in_a_kernel).value()
    assert (result, after) == ("[9, 9, 9]\n", "[2, 2]\n")
    assert "rank 0 raised" in failure and "in broken" in failure and "ZeroDivisionError" in failure
    assert "KeyboardInterrupt" in interruption
