"""An array call on host arrays runs none of anycomm's Python, in any form that is native."""

import itertools
import sys

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _arrays


def calls(comm, array):
    """Each form of each array call. `array(*shape)` makes an argument."""
    peer, size = 1 - comm.rank, comm.size
    for mode, root in itertools.product(({}, {"async_op": True}, {"timeout": 50}), range(size)):
        yield comm.barrier, (), mode
        yield comm.broadcast, (array(), root), mode
        yield comm.scatter, (array(size), root), {"out": array(), **mode}
        yield (
            comm.exchange,
            ([(array(), peer), (array(), comm.rank)], [(array(), peer), (array(), comm.rank)]),
            mode,
        )
        for method, args, out in [
            (comm.all_gather, (array(),), array(size)),
            (comm.gather, (array(), root), array(size)),
            (comm.all_to_all, (array(size),), array(size)),
            (comm.all_reduce, (array(), "sum"), array()),
            (comm.all_reduce, (array(), "max"), array()),
            (comm.reduce, (array(), "avg", root), array()),
            (comm.reduce_scatter, (array(size), "sum"), array()),
        ]:
            yield method, args, mode
            yield method, args, {"out": out, **mode}
        rows = array(size)
        yield comm.all_gather, (rows[comm.rank],), {"out": rows, **mode}
        yield comm.reduce_scatter, (rows,), {"out": rows[comm.rank], **mode}
    yield comm.all_gather_v, (array(),), {}
    yield comm.all_to_all_v, ([array(), array()],), {}
    for send, recv in ((comm.send, comm.recv), (comm.isend, comm.irecv)):
        yield recv if comm.rank else send, (array(), peer), {}


def frames_in(comm, planned):
    """The functions of anycomm's that this thread ran, with the async calls all in flight."""
    seen = set()

    def profile(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("anycomm"):
            seen.add(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")

    results, work = [], anycomm.Work
    sys.setprofile(profile)
    try:
        for method, args, options in planned:
            results.append(method(*args, **options))
        for result in results:
            if isinstance(result, work):
                result.done()
                result.wait()
    finally:
        sys.setprofile(None)
    return seen


def count_frames(backend, frameworks):
    found = {}
    with anycomm.init(backend) as comm:
        for framework, count, step in itertools.product(frameworks, (3, 40_001), (1, 2)):

            def array(*rows, framework=framework, count=count, step=step):
                values = np.ones((*rows, count * step), "float32")
                return _arrays.from_numpy(values, framework)[..., ::step]

            comm.all_gather_v(array())  # the first use of a framework finds its adapter
            found[framework, count, step] = frames_in(comm, list(calls(comm, array)))
        narrow = frames_in(comm, [(comm.all_reduce, (np.ones(3, "int8"),), {})])
    return {form: names for form, names in found.items() if names}, bool(narrow)


@pytest.mark.parametrize(
    ("backend", "frameworks"), [("shm", ["numpy", "torch", "paddle"]), ("mpi", ["numpy"])]
)
def test_no_python_frame_runs(backend, frameworks):
    """mpi has no sum of int8, so there the counter must see the generic algorithm."""
    assert ranks.values(count_frames, 2, backend, frameworks) == [({}, backend == "mpi")] * 2
