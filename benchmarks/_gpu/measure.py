"""What the ranks run. Each section yields rows, and the sides of a row are timed by turns."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from anycomm import _arrays, _introspect
from anycomm._core.view import view_of
from anycomm.harness.bench._rounds import Effort, interleave, seconds_a_call
from anycomm.harness.bench._timing import Action, Call, Probe, fused
from anycomm.harness.conformance._cuda import Graph

Row = dict[str, Any]

MIB = 1 << 20
SMALL = 1024  # bytes


class Bench:
    """On a `shared` GPU the smallest call takes tens of milliseconds, so fewer are made."""

    def __init__(self, comm: Any, control: Any, effort: Effort, largest: int, shared: bool) -> None:
        self.comm, self.control, self.effort, self.largest = comm, control, effort, largest
        self.shared, self.burst = shared, 4 if shared else 16
        self.framework = _introspect.device_arrays(comm)
        self.adapter = _arrays.adapter_named(self.framework)

    def zeros(self, nbytes: int, *rows: int) -> Any:
        values = np.zeros((*rows, nbytes // 4), "float32")
        return _arrays.from_numpy(values, self.framework, self.comm.device)

    def drain(self) -> None:
        """Spins, since a thread that has slept is slow in its next calls."""
        event, deadline = self.adapter.record(self.comm.device), time.monotonic() + 60
        while not event.done():
            if time.monotonic() > deadline:
                raise TimeoutError("the device has not finished after 60 s")

    def _level(self) -> None:
        self.drain()
        self.control.barrier()

    def enqueue_only(self, action: Action, units: int) -> Probe:
        return Probe(action, self._level, units)

    def in_a_burst(self, call: Call) -> Probe:
        """Too few calls to fill a queue, after one outside the clock that warms the caches."""
        return Probe(fused(*[call] * self.burst), fused(Call(self._level), call), self.burst)

    def to_the_end(self, action: Action, units: int = 1) -> Probe:
        return Probe(fused(Call(action), Call(self.drain)), self._level, units)

    def rounds(self, **probes: Probe) -> dict[str, list[float]]:
        """The microseconds of each probe in each round, on the slowest rank."""
        for probe in probes.values():  # a first call connects, and would distort the plan
            seconds_a_call(self.control, probe, 1)
        timings = interleave(self.control, list(probes.values()), self.effort)
        self._level()
        return {name: timing.rounds_us for name, timing in zip(probes, timings, strict=True)}

    def library(self, op: str, x: Any, out: Any, root: int = 0) -> Call:
        self._level()
        if (action := _introspect.baseline(self.comm, op, x, out, root=root)) is None:
            raise RuntimeError(f"{self.comm.backend} has no baseline for {op}")
        return Call(action)


def _small_forms(bench: Bench) -> Iterator[tuple[str, Call, Callable[[], Call]]]:
    """Each form's name, its call, and what makes the library's own."""
    comm = bench.comm
    x, out, rows = bench.zeros(SMALL), bench.zeros(SMALL), bench.zeros(SMALL, comm.size)

    def start_and_wait() -> None:
        comm.all_reduce(x, async_op=True).wait()

    # Rank 0 sends to rank 1, but every rank must ask for both baselines.
    def by_role(send: Call, recv: Call) -> Call:
        return [send, recv, Call(fused())][min(comm.rank, 2)]

    def message() -> Call:
        peer = int(comm.rank == 0)
        return by_role(bench.library("send", x, None, peer), bench.library("recv", out, out, peer))

    reduce_into = partial(partial, bench.library, "all_reduce", x)
    gather = partial(bench.library, "all_gather", x, rows)
    yield "all_reduce", Call(comm.all_reduce, (x,)), reduce_into(x)
    yield "all_reduce, out=", Call(comm.all_reduce, (x,), {"out": out}), reduce_into(out)
    yield "all_reduce, async + wait", Call(start_and_wait), reduce_into(x)
    yield "all_gather, out=", Call(comm.all_gather, (x,), {"out": rows}), gather
    yield "send or recv", by_role(Call(comm.send, (x, 1)), Call(comm.recv, (out, 0))), message


def _frames_in(action: Action) -> list[int]:
    """anycomm's own, and those of the libraries under it."""
    counts = [0, 0]

    def profile(frame: Any, event: str, _: object) -> None:
        if event == "call" and (module := frame.f_globals.get("__name__", __name__)) != __name__:
            counts[not module.startswith("anycomm")] += 1

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return counts


def frames(bench: Bench) -> Iterator[Row]:
    for name, ours, _ in _small_forms(bench):
        fused(ours, ours)()
        bench.drain()
        counts = np.array(_frames_in(fused(*[ours] * bench.burst))) / bench.burst
        bench.drain()
        own, other = bench.control.all_reduce(counts, "max").tolist()
        yield {"name": name, "frames": own, "other_frames": other}


def host(bench: Bench) -> Iterator[Row]:
    for name, ours, library in _small_forms(bench):
        probes = map(bench.in_a_burst, (ours, library()))
        yield {"name": name, "us": bench.rounds(anycomm=next(probes), library=next(probes))}


def whole(bench: Bench) -> Iterator[Row]:
    comm = bench.comm
    for op in ("all_reduce",) if bench.shared else ("all_reduce", "all_gather"):
        for mib in (mib for mib in (1, 4, 16, 64, 256, 1024) if mib <= bench.largest):
            if op == "all_reduce":
                x = out = bench.zeros(mib * MIB)
                call = Call(comm.all_reduce, (x,))
            else:
                x = bench.zeros(mib * MIB // comm.size)
                out = bench.zeros(mib * MIB // comm.size, comm.size)
                call = Call(comm.all_gather, (x,), {"out": out})
            batch = 1 if bench.shared else max(1, 8 // mib)
            ours, theirs = (
                bench.to_the_end(fused(*[each] * batch), batch)
                for each in (call, bench.library(op, x, out))
            )
            yield {"name": f"{op}, {mib} MiB", "us": bench.rounds(anycomm=ours, library=theirs)}


def overlap(bench: Bench) -> Iterator[Row]:
    comm, adapter, mib = bench.comm, bench.adapter, min(4 if bench.shared else 16, bench.largest)
    x = bench.zeros(mib * MIB)
    a, b = (
        view_of(bench.zeros(4 * min(64, bench.largest) * MIB)).buffer.view("float32")
        for _ in range(2)
    )
    has_kernel = adapter.reduce(a, b, "sum")
    step = Call(adapter.reduce, (a, b, "sum")) if has_kernel else Call(adapter.copy, (a, b))
    call = fused(Call(comm.all_reduce, (x,)))

    def seconds(action: Action) -> float:
        return min(seconds_a_call(bench.control, bench.to_the_end(action), 2) for _ in range(2))

    # As much computation as communication, if that fits the device's queue.
    compute = fused(
        *[step] * min(max(round(8 * seconds(call) / seconds(fused(*[step] * 8))), 1), 256)
    )

    def overlapped() -> None:
        work = comm.all_reduce(x, async_op=True)
        compute()
        work.wait()

    actions = {
        "overlapped": overlapped,
        "in series": fused(Call(call), Call(compute)),
        "call alone": call,
        "compute alone": compute,
    }
    probes = {name: bench.to_the_end(action) for name, action in actions.items()}
    yield {"name": f"all_reduce, {mib} MiB", "us": bench.rounds(**probes)}


def graph(bench: Bench) -> Iterator[Row]:
    adapter, device, burst = bench.adapter, bench.comm.device, bench.burst
    stream = adapter.new_stream(device)
    with adapter.using(device, stream), Graph(stream) as captured:
        eager = fused(*[Call(bench.comm.all_reduce, (bench.zeros(SMALL),))] * burst)
        eager()
        bench.drain()
        with captured.capture():
            eager()
        for name, probe in (("host", bench.enqueue_only), ("whole", bench.to_the_end)):
            times = bench.rounds(replay=probe(captured.replay, burst), eager=probe(eager, burst))
            yield {"name": f"all_reduce, {name} time", "us": times}


SECTIONS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    section.__name__: section for section in (frames, host, whole, overlap, graph)
}
