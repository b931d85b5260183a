"""The benchmark's whole set calls every method, and notices a wrong result."""

import sys
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WRITE_NO_DATA = ("barrier", "split_close")


def spoil(result):
    """Change one value in a result, in place."""
    if isinstance(result, np.ndarray):
        result[(-1,) * result.ndim] += 1
    elif isinstance(result, list):
        spoil(result[-1])
    elif isinstance(result, dict) and "arrays" in result:
        spoil(result["arrays"])
    elif isinstance(result, dict):
        result["step"] += 1


class Watched:
    """A communicator or a work that records its methods' names, and may spoil their results."""

    def __init__(self, real, called, spoils):
        self._real, self._called, self._spoils = real, called, spoils

    def __getattr__(self, name):
        found = getattr(self._real, name)

        def call(*args, **keywords):
            self._called.add(name)
            result = found(*args, **keywords)
            if name in ("split", "isend", "irecv") or keywords.get("async_op"):
                return Watched(result, self._called, self._spoils)
            if self._spoils:
                spoil(result)
            return result

        return call if callable(found) else found


def body(backend, folder):
    sys.path.insert(0, folder)
    from _targets.whole_set.measure import time_point
    from _targets.whole_set.points import cross_product, standard
    from _targets.whole_set.source import Scope
    from _targets.whole_set.steps import Step

    from anycomm.harness.bench._rounds import Effort

    called, wrong = set(), []
    with anycomm.init("shm") as control, anycomm.init(backend) as comm:
        from mpi4py import MPI

        world, once = MPI.COMM_WORLD.Dup(), Effort(0, rounds=1, iters=1, warmup=0)
        for point in cross_product(None, None, [0, 40]):
            with Scope(comm, world) as scope:
                step = Step(scope, point)
                wrong += [(point, side) for side in step.sides if not step.is_right(side)]
        for point in dict.fromkeys(p._replace(nbytes=p.nbytes and 40) for p in standard()):
            time_point(Watched(comm, called, False), control, world, point, once, 2)
            if point.op not in WRITE_NO_DATA:
                with pytest.raises(RuntimeError, match="wrong result, through anycomm"):
                    time_point(Watched(comm, set(), True), control, world, point, once, 2)
    return called, repr(wrong)


def test_the_set_calls_every_method_and_validates_both_sides():
    public = {name for name in dir(anycomm.Communicator) if not name.startswith("_")}
    methods = {name for name in public if callable(getattr(anycomm.Communicator, name))}
    (first, wrong_first), (last, wrong_last) = ranks.values(
        body, 2, "mpi", str(BENCHMARKS), deadline=300
    )
    assert wrong_first == wrong_last == "[]"
    elsewhere = {"probe", "rebuild"}  # in containers.py and elastic.py
    assert (first | last) - {"wait"} == methods - {"abort", *elsewhere}
