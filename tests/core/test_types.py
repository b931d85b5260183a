"""What a type checker and `help` see."""

import ast
import inspect
import pydoc
import re
import sys
import weakref
from unittest import mock

import numpy as np

import anycomm
import ranks

PROGRAM = """\
from collections import OrderedDict
from typing import Any, NamedTuple, assert_type

import numpy as np
from numpy.typing import NDArray

import anycomm
from anycomm import Communicator, Work

Floats = NDArray[np.float32]


class Tensor: ...


def use(comm: Communicator, x: Floats, t: Tensor, later: bool, color: int | None) -> None:
    assert_type(comm.all_reduce(x, "max"), Floats)
    assert_type(comm.all_gather(t), Tensor)
    assert_type(comm.all_gather(x, out=t), Tensor)
    assert_type(comm.all_to_all(t, async_op=True), Work[Tensor])
    assert_type(comm.reduce_scatter(t, async_op=later), Tensor | Work[Tensor])
    assert_type(comm.gather(t), Tensor | None)
    assert_type(comm.reduce(t, async_op=True).wait(), Tensor | None)
    assert_type(comm.scatter(None, out=t), Tensor)
    assert_type(comm.broadcast(t, np.int64(0)), Tensor)
    assert_type(comm.all_gather_v(t), list[Tensor])
    assert_type(comm.irecv(t, 0), Work[Tensor])
    assert_type(comm.exchange([(x, 0)], [(t, 0)]), list[Tensor])
    assert_type(comm.recv_object(0), Any)
    comm.exchange([(x, 0)])
    comm.split(1).barrier()
    comm.barrier(async_op=True).wait()
    anycomm.init().barrier()
    comm.all_gather(x).wait()  # wrong
    comm.all_reduce(x, op="mean")  # wrong
    comm.gather(x).sum()  # wrong
    comm.split(color).barrier()  # wrong
    comm.all_reduce(x, async_op=True).sum()  # wrong
    comm.scatter(x)  # wrong


class Batch(NamedTuple):
    x: Floats
    length: int


async def nest(comm: Communicator, state: OrderedDict[str, Tensor], batch: Batch) -> None:
    assert_type(comm.broadcast(state), OrderedDict[str, Tensor])
    assert_type(comm.all_reduce({"loss": 0.5}), dict[str, float])
    assert_type(comm.all_reduce(3), int)
    assert_type(comm.all_gather([batch.x]), list[Floats])
    assert_type(comm.all_gather(0.5), NDArray[Any])
    assert_type(await comm.irecv(batch, comm.probe()), Batch)
    assert_type(anycomm.wait_any([comm.irecv(batch, 0), comm.isend(state, 0)]), int)
    comm.recv(batch, comm.probe(block=False))  # wrong
    comm.all_reduce(batch).mask  # wrong
"""


def test_mypy_flags_exactly_the_mistakes_in_a_users_file(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    result = ranks.command(mypy, env={"MYPYPATH": str(ranks.TESTS.parent / "src")}, cwd=tmp_path)
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    flagged = set(map(int, re.findall(r"^user.py:(\d+): error", result.stdout, re.M)))
    assert flagged == wrong, result.stdout


def stub_signatures():
    """Each method's overloads, as the names of their parameters."""
    stub = (ranks.TESTS.parent / "src/anycomm/_core/communicator.pyi").read_text()
    found = {}
    for node in ast.walk(ast.parse(stub)):
        if isinstance(node, ast.FunctionDef):
            names = [argument.arg for argument in node.args.args[1:] + node.args.kwonlyargs]
            found.setdefault(node.name, []).append(names)
    return found


def test_each_method_of_a_live_communicator_has_its_signature_and_help():
    stubs = stub_signatures()
    with anycomm.init("shm") as comm:
        methods = {name: getattr(comm, name) for name in dir(comm) if name[0] != "_"}
        methods = {name: method for name, method in methods.items() if callable(method)}
        assert len(methods) == 27
        for name, method in methods.items():
            signature = inspect.signature(method)
            assert all(names == list(signature.parameters) for names in stubs[name]), name
            text = pydoc.render_doc(method, renderer=pydoc.plaintext)
            assert f"{name}{signature}" in text and method.__doc__.splitlines()[0] in text
        work = comm.barrier(async_op=True)
        assert (
            isinstance(work, anycomm.Work) and str(inspect.signature(work.wait)) == "(timeout=None)"
        )


def test_a_communicator_is_an_ordinary_object():
    with anycomm.init("shm") as comm:
        assert type(comm) is anycomm.Communicator and weakref.ref(comm)() is comm
        comm.label = "trainers"
        with mock.patch.object(anycomm.Communicator, "all_reduce", return_value=7):
            assert comm.all_reduce(np.ones(1)) == 7
