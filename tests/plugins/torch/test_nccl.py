"""torch-nccl on the simulation in cuda_double.py, and that simulation against a CUDA build."""

import inspect
import mmap
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks

N = 3
BASE = np.arange(1, 7).reshape(N, 2)


def start(**options):
    from plugins.torch import cuda_double

    cuda_double.install()
    return cuda_double, anycomm.init("torch-nccl", timeout=60, **options)


def calls(rank):
    """Each call: its method, arguments, keywords, and this rank's result. Rank r has BASE + r."""
    mine, everyone = BASE + rank, np.stack([BASE + r for r in range(N)])
    at_root, blank = rank == 1, np.zeros_like(BASE)
    return {
        "all_gather": ((mine,), {}, everyone),
        "all_to_all": ((mine,), {}, everyone[:, rank]),
        "broadcast": ((mine, 1), {}, everyone[1]),
        "gather": ((mine, 1), {}, everyone if at_root else None),
        "scatter": ((mine if at_root else None, 1), {"out": blank[0]}, everyone[1, rank]),
        "all_reduce": ((mine, "max"), {"out": blank}, everyone.max(0)),
        "reduce": ((mine, "prod", 1), {"out": blank if at_root else None}, everyone.prod(0)),
        "reduce_scatter": ((mine, "sum"), {}, everyone.sum(0)[rank]),
    }


def tour():
    from anycomm._arrays import from_numpy, to_numpy
    from anycomm._introspect import last_path

    double, comm = start()
    rank, found = comm.rank, {}

    def gpu(value, dtype="float32"):
        if not isinstance(value, np.ndarray):
            return value
        return from_numpy(value.astype(dtype), "torch", comm.device)

    def ring(x):
        out = gpu(np.zeros_like(BASE))
        return lambda: comm.exchange([(x, (rank + 1) % N)], [(out, (rank - 1) % N)])[0]

    for op, (args, keywords, expected) in calls(rank).items():
        given = [gpu(arg) for arg in args]
        result = getattr(comm, op)(*given, **{key: gpu(value) for key, value in keywords.items()})
        right = rank != 1 if result is None else np.array_equal(to_numpy(result), expected)
        kept = op == "broadcast" or args[0] is None or np.array_equal(to_numpy(given[0]), args[0])
        found[op] = last_path(comm), right, kept

    for dtype, op in (("float16", "avg"), ("uint32", "sum"), ("int16", "sum"), ("uint64", "max")):
        result = comm.all_reduce(gpu(np.array([rank + 1]), dtype), op)
        found[dtype] = last_path(comm) == "native", to_numpy(result).item()

    # The input is filled behind a gate, on a stream of the caller's, and read back on that stream.
    for name, prepare in (("collective", lambda x: lambda: comm.all_reduce(x)), ("batch", ring)):
        x, source, copy = gpu(BASE * 0), gpu(BASE + rank), gpu(BASE * 0)
        call, side = prepare(x), double.Stream(comm.device.index)
        call()  # connects
        double.current_stream(comm.device.index).mark().wait()
        with double.stream(side):
            gate = side.hold()
            x.copy_(source)
            copy.copy_(call())
            gate.set()
            found[name] = to_numpy(copy).tolist()

    x, gate = gpu(BASE), double.current_stream(comm.device.index).hold()
    work = comm.all_reduce(x, async_op=True)
    early = work.done()
    gate.set()
    found["async"] = early, to_numpy(work.wait()).tolist()

    comm.barrier()
    found["host"] = comm.all_reduce(np.ones(1)).item(), comm.all_gather_object("r" * rank)
    with comm.split(rank % 2) as child:
        found["split"] = to_numpy(child.all_reduce(gpu(np.array([rank])))).item()
    comm.close()
    variables = {name: value for name, value in os.environ.items() if "TORCH_NCCL" in name}
    return found | {"end": ({group.state for group in double.groups}, double.contexts, variables)}


def environment(folder):
    return {"CUDA_DOUBLE_FOLDER": str(folder), "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    env = environment(tmp_path_factory.mktemp("nccl")) | {"TORCH_NCCL_BLOCKING_WAIT": "1"}
    return ranks.values(tour, N, env=env)


@pytest.mark.parametrize("op", calls(0))
def test_a_collective_is_native_and_right_and_keeps_its_input(found, op):
    assert [rank[op] for rank in found] == [("native", True, True)] * N


@pytest.mark.parametrize(
    ("dtype", "native", "value"),
    [("float16", True, 2), ("uint32", True, 6), ("int16", False, 6), ("uint64", False, 3)],
)
def test_what_nccl_lacks_is_made_up_for(found, dtype, native, value):
    assert [rank[dtype] for rank in found] == [(native, value)] * N


def test_calls_are_ordered_on_the_current_stream_and_do_not_block(found):
    for index, rank in enumerate(found):
        assert rank["collective"] == (N * BASE + 3).tolist()
        assert rank["batch"] == (BASE + (index - 1) % N).tolist()
        assert rank["async"] == (False, (N * BASE).tolist())


def test_host_arrays_objects_and_split(found):
    assert [rank["host"] for rank in found] == [(3, ["", "r", "rr"])] * N
    assert [rank["split"] for rank in found] == [2, 1, 2]


def test_it_shuts_down_and_leaves_other_gpus_and_the_environment_alone(found):
    variables = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
    assert [rank["end"] for rank in found] == [({"shut down"}, {r}, variables) for r in range(N)]


def fails():
    """NCCL reports an error on rank 0, whose stream stays stuck while it aborts."""
    double, comm = start(check=False)
    x = double.empty(1, device=comm.device)
    comm.all_reduce(x, async_op=True).wait()  # the first collective waits for the peers
    double.current_stream(comm.rank).mark().wait()
    comm.barrier()
    if comm.rank == 0:
        gate = double.current_stream(0).hold()
        work = comm.all_reduce(x, async_op=True)
        for group in double.groups:
            group.error = double.ErrorType.COMM_ERROR
    with pytest.raises(anycomm.CommError) as caught:
        while comm.rank == 0 and not work.done():
            time.sleep(0.01)
        comm.recv_object(0)
    if comm.rank == 0:
        while {group.state for group in double.groups} != {"aborted"}:
            time.sleep(0.01)
        gate.set()
    comm.close()
    for stream in list(double.streams.values()):
        stream.mark().wait()
    return str(caught.value), {group.state for group in double.groups}


def test_an_error_in_nccl_aborts_every_group(tmp_path):
    for message, states in ranks.values(fails, 2, env=environment(tmp_path)):
        assert "COMM_ERROR" in message
        assert states == {"aborted"}


def exit_during_a_slow_abort():
    from anycomm._runtime import shutdown
    from plugins.torch.cuda_double import ProcessGroupNCCL

    abort = ProcessGroupNCCL.abort

    def slow(group):
        time.sleep(2)
        abort(group)
        print("aborted;", end="")

    ProcessGroupNCCL.abort = slow
    _, comm = start()
    shutdown.ABORT_SECONDS = 0.5  # so that close leaves the wait to the exit
    comm.abort()
    comm.close()


def test_aborts_end_before_the_interpreter_does(tmp_path):
    """A thread that comes back from torch's C++ any later aborts the process."""
    for outcome in ranks.run(exit_during_a_slow_abort, 2, env=environment(tmp_path)):
        assert outcome.status == 0 and outcome.output.count("aborted;") == 2, outcome.output


def test_a_cuda_build_has_the_calls_that_the_double_has():
    import torch
    import torch.distributed as dist

    if not dist.is_nccl_available():
        pytest.skip("this torch is not a CUDA build")
    from anycomm_torch._group import NO_TIMEOUT
    from anycomm_torch._nccl import _VARIABLES
    from plugins.torch import cuda_double

    real, double = dist.ProcessGroupNCCL, cuda_double.ProcessGroupNCCL
    signatures = {
        "__init__": ["Store", "Int", "Int", "Options"],
        "eager_connect_single_device": ["torch.device"],
        "allreduce": ["[torch.Tensor]", "AllreduceOptions"],
        "reduce": ["[torch.Tensor]", "ReduceOptions"],
        "broadcast": ["[torch.Tensor]", "BroadcastOptions"],
        "_allgather_base": ["torch.Tensor", "torch.Tensor", "AllgatherOptions"],
        "_reduce_scatter_base": ["torch.Tensor", "torch.Tensor", "ReduceScatterOptions"],
        "send": ["[torch.Tensor]", "Int", "Int"],
        "recv": ["[torch.Tensor]", "Int", "Int"],
    } | {
        name: []
        for name in ("_start_coalescing", "_end_coalescing", "get_error", "shutdown", "abort")
    }
    for name, types in signatures.items():
        assert len(inspect.signature(getattr(double, name)).parameters) == 1 + len(types), name
        pattern = "".join(f", [^,]*{re.escape(kind)}[^,]*" for kind in types)
        assert re.search(rf"{name}\(self: [^,]*{pattern}\) ->", getattr(real, name).__doc__), name
    assert real.bound_device_id.fset
    options = real.Options()
    options._timeout, options.config.blocking = NO_TIMEOUT, 1
    assert (options._timeout, options.config.blocking) == (NO_TIMEOUT, 1)
    library = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        assert [name for name in _VARIABLES if binary.find(name.encode()) < 0] == []
