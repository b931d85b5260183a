"""CuPy's own graph capture. The conformance suite has the calls themselves."""

import contextlib
import gc

import numpy as np
import pytest

import anycomm
import ranks
import standin
from gpu.cases import Cases, connected, device, eventually, new_stream, values

case = Cases(2, connected, kernels=True)


@contextlib.contextmanager
def capture(graphs):
    """Adds the graph to a list. CuPy's default mode is the relaxed one, which hides mistakes."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        yield
    finally:
        graphs.append(stream.end_capture())


@case
def results_copies_and_generic_reductions_are_captured(comm):
    with new_stream():
        x, small = device([0, 0, 0, 0]), device([0], "int16")
        with capture(graphs := []):
            work = comm.all_gather(x[::2], async_op=True)
            total = comm.all_reduce(small)
            rows = work.wait()
        assert work.wait() is rows  # once the capture has ended, this orders nothing
        for step in (1, 5):
            x.set(np.float32([step, 0, comm.rank, 0]))
            small.set(np.int16([step]))
            graphs[0].launch()
            assert values(rows) == [[step, 0], [step, 1]] and values(total) == [2 * step]


@case
def a_container_is_captured(comm):
    with new_stream():
        x = {"a": device([0, 0]), "b": [device([0], "int16"), device([0])]}
        with capture(graphs := []):
            rows = comm.all_gather(x, async_op=True).wait()
            comm.all_reduce(x)
        for step in (1, 5):
            for leaf in (x["a"], *x["b"]):
                leaf.set(np.full(leaf.shape, step + comm.rank, leaf.dtype))
            graphs[0].launch()
            assert [values(leaf) for leaf in x["b"]] == [[2 * step + 1]] * 2
            assert values(rows["a"]) == [[step] * 2, [step + 1] * 2]


@case
def a_captured_call_records_no_event(comm):
    with new_stream():
        x = device([1])
        before = standin.count("records")
        with capture([]):
            comm.all_reduce(x)
        assert standin.count("records") == before


@case
def what_a_graph_cannot_hold_is_refused(comm):
    with anycomm.init("shm", timeout=30) as host, new_stream():
        x, other = device([1]), device([1])
        finished = comm.all_reduce(device([1]), async_op=True)
        eventually(finished.done)
        pending = comm.irecv(other, 1) if comm.rank == 0 else None
        host.barrier()
        with capture(graphs := []):
            finished.wait()
            if pending:
                with pytest.raises(RuntimeError, match="before the capture began"):
                    pending.wait()
            work = comm.all_reduce(x, async_op=True)
            with pytest.raises(RuntimeError, match="only when its graph does"):
                work.done()
            with new_stream(), pytest.raises(RuntimeError, match="stream is being captured"):
                comm.all_reduce(other, async_op=True)
            work.wait()
            for refused in (comm.close, lambda: host.all_reduce(x), lambda: host.gather_object(x)):
                with pytest.raises(RuntimeError, match="can't be captured"):
                    refused()
        host.barrier()
        (pending or comm.isend(other, 0)).wait()
        graphs[0].launch()
        assert values(x) == [2]


@case
def a_host_backends_copies_do_not_spoil_a_capture(comm):
    with anycomm.init("shm", timeout=30) as host, host.split(0) as side, new_stream():
        x = device([1])
        if comm.rank == 1:
            side.barrier()
        work = host.all_reduce(x, async_op=True)
        with capture([]):
            if comm.rank == 0:
                side.barrier()
            eventually(work.done)
        assert values(x) == [2]


@case
def a_closed_communicator_ends_once_its_graphs_have(comm):
    gc.collect()
    comm.split(0).close()
    before = standin.count("communicators")
    with new_stream():
        x = device([1])
        with comm.split(0) as child, capture(graphs := []):
            child.all_reduce(x)
        assert standin.count("communicators") == before + 1
        graphs.pop().launch()
        assert values(x) == [2]

    def all_have_ended():
        comm.split(0).close()
        return comm.all_reduce(np.int8([standin.count("communicators") == before]), "min")[0]

    eventually(all_have_ended)


test_graphs = case.tests(__file__)


def replay_without_a_peer():
    with pytest.raises(anycomm.RemoteError, match="cheese"), connected() as comm, new_stream():
        x = device([1])
        with capture(graphs := []):
            comm.all_reduce(x)
        comm.barrier()
        if comm.rank == 1:
            comm.recv(np.ones(1), 0)
            comm.abort("out of cheese")
            comm.barrier()
        comm.send(np.ones(1), 1)
        for _ in range(2):
            graphs[0].launch()
            values(x)


def test_a_failure_ends_replays_and_is_told():
    replayer, _ = ranks.run(replay_without_a_peer, 2, env=standin.env(silent=True), deadline=60)
    assert replayer.returned and replayer.status == 0
    assert "the graphs that hold this call give garbage" in replayer.output
