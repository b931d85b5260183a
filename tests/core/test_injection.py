"""An exception at any step of a call ends in the right result, or in an error on every rank.

Rank 1 catches the exception and goes on to its next call, as a program that skips a batch does.
The steps are each allocation in compiled code, and each call of a function in Python.
"""

import ctypes
import itertools
import signal
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks


class Preempted(Exception):
    pass


def preempt(signum, frame):
    raise Preempted


def operations(comm, step):
    """Each gives a method, its arguments and its options. All that it receives must be `step`."""
    peer = 1 - comm.rank

    def full(*shape, dtype="float32"):
        return np.full(shape, step, dtype)

    def blank(*shape):
        return np.full(shape, -1, "float32")

    def message(send, sent, recv, *given, sender=1):
        return (send, (sent, peer), {}) if comm.rank == sender else (recv, (*given, peer), {})

    big = {"small": full(100), "large": full(9000)}
    return {
        "barrier": (comm.barrier, (), {}),
        "broadcast": (comm.broadcast, (full(5) if comm.rank else blank(5), 1), {}),
        "all_gather": (comm.all_gather, (full(5),), {}),
        "gather": (comm.gather, (full(10)[::2], 1), {}),
        "scatter": (comm.scatter, (full(2, 5),), {"out": blank(10)[::2]}),
        "all_to_all": (comm.all_to_all, (full(2, 9000),), {}),
        "all_reduce": (comm.all_reduce, (full(10)[::2], "max"), {"async_op": True}),
        "narrow_reduce": (comm.reduce, (full(5, dtype="int8") * comm.rank, "sum", 1), {}),
        "reduce_scatter": (comm.reduce_scatter, (full(2, 5), "avg"), {}),
        "send": message(comm.send, full(10)[::2], comm.recv, blank(5)),
        "irecv": message(comm.isend, full(9000), comm.irecv, blank(9000), sender=0),
        "exchange": (comm.exchange, ([(full(5), peer)], [(blank(5), peer)]), {}),
        "all_gather_v": (comm.all_gather_v, (full(9000 * comm.rank),), {}),
        "all_to_all_v": (comm.all_to_all_v, ([full(1), full(100)],), {}),
        "broadcast_object": (comm.broadcast_object, (big, 1), {}),
        "all_gather_object": (comm.all_gather_object, (step,), {}),
        "gather_object": (comm.gather_object, (big, 1), {}),
        "scatter_object": (comm.scatter_object, ([step, step], 1), {}),
        "send_object": message(comm.send_object, big, comm.recv_object),
        "recv_object": message(comm.send_object, big, comm.recv_object, sender=0),
    }


def is_right(result, step):
    if isinstance(result, list | dict):
        items = result.values() if isinstance(result, dict) else result
        return all(is_right(item, step) for item in items)
    return result is None or bool(np.all(result == step))


def fail_allocation(library):
    allocator = ctypes.PyDLL(library)
    allocator.install()
    call, py = allocator.call_failing, ctypes.py_object
    call.restype, call.argtypes = py, [py, py, py, ctypes.c_long, py]

    def inject(method, args, options, nth, fired):
        values = (method.__self__, *args, *options.values())
        return call(method.__func__, values, tuple(options), nth, fired)

    return inject


def interrupt_python(method, args, options, nth, fired):
    """A signal comes as the nth Python function starts."""
    calls = itertools.count(1)

    def profile(frame, event, argument):
        if event == "call" and next(calls) == nth:
            fired.append(True)
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(profile)
    try:
        return method(*args, **options)
    finally:
        sys.setprofile(None)


def trial(backend, name, inject, nth):
    """Whether the exception was raised, and whether this rank ended in a CommError."""
    comm, fired = anycomm.init(backend, timeout=90), []
    failed = False
    try:
        for step in (1, 2):
            method, args, options = operations(comm, step)[name]
            try:
                if comm.rank == 1 and step == 1:
                    result = inject(method, args, options, nth, fired)
                else:
                    result = method(*args, **options)
            except (MemoryError, SystemError, Preempted, KeyboardInterrupt):
                assert fired  # CPython makes a SystemError of a few failed allocations
                continue
            result = result.wait() if isinstance(result, anycomm.Work) else result
            assert is_right(result, step), (name, nth, step, result)
        comm.barrier()
    except anycomm.CommError as error:
        assert error.ranks == (1,) and type(error) is not anycomm.CommTimeoutError, (
            name,
            nth,
            error,
        )
        failed = True
    comm.close()
    return bool(fired), failed


def inject_everywhere(backend, kind, library, names, most):
    inject = fail_allocation(library) if kind == "memory" else interrupt_python
    signal.signal(signal.SIGUSR1, signal.default_int_handler if kind == "ctrl-c" else preempt)
    failures = 0
    for name in names:
        trial(backend, name, inject, 0)  # fills the caches, so that the steps stay the same
        for nth in range(1, most + 1):
            outcome = trial(backend, name, inject, nth)
            with anycomm.init("shm", timeout=20) as fresh:
                (_, there), (fired, here) = fresh.all_gather_object(outcome)
            assert there == here, f"{name}, step {nth}: only one rank had an error"
            failures += here
            if not fired:
                break
    return failures


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("allocator") / "allocator.so"
    source, headers = Path(__file__).with_name("failing_allocator.c"), sysconfig.get_path("include")
    result = ranks.command(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", built])
    assert result.returncode == 0, result.stderr
    return str(built)


class Alone:
    """Stands for a communicator, to list the operations."""

    rank = 0

    def __getattr__(self, name):
        return name


EVERY = list(operations(Alone(), 0))


@pytest.mark.parametrize(
    ("backend", "kind", "names"),
    [
        ("shm", "memory", ["all_gather", "all_reduce", "send", "irecv", "all_gather_object"]),
        ("mpi", "handler", ["narrow_reduce"]),
        ("torch-gloo", "ctrl-c", ["all_gather", "send"]),
    ],
)
def test_an_exception_at_each_early_step(library, backend, kind, names):
    arguments = inject_everywhere, 2, backend, kind, library, names, 8
    assert min(ranks.values(*arguments, deadline=300)) >= len(names)


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    ("backend", "kind"), [("shm", "memory"), ("mpi", "handler"), ("torch-gloo", "handler")]
)
def test_an_exception_at_each_step_of_each_operation(library, backend, kind):
    arguments = inject_everywhere, 2, backend, kind, library, EVERY, 1000
    assert min(ranks.values(*arguments, deadline=2300)) >= 10
