"""One contender at one point: what to time, how to check it, and the result."""

from dataclasses import asdict

import numpy as np

from anycomm import _introspect
from anycomm.harness.bench._buffers import Buffers, Point
from anycomm.harness.bench._compose import on_stream, queued, rotating, start_both, then_wait
from anycomm.harness.bench._memory import run_or_skip
from anycomm.harness.bench._quantise import Quantised
from anycomm.harness.bench._session import Contender, Session
from anycomm.harness.bench._timing import Action, Call, Probe, fused, nothing
from anycomm.harness.bench.catalog import bandwidths
from anycomm.harness.results import (
    MEDIAN_OF_SLOWEST,
    Baseline,
    Compute,
    Pair,
    Quantisation,
    Result,
    Timing,
)

_STEPS = ("quantise", "communicate", "dequantise")


def empty_result(session: Session, point: Point, contender: Contender) -> Result:
    """A result that describes the measurement, and has no times yet."""
    settings, work = session.settings, point.work
    result = Result(
        backend=contender.name,
        op=work.op,
        dtype=work.dtype,
        ranks=point.ranks,
        bytes=point.nbytes,
        count=point.elements,
        reduction=work.reduction,
        root=work.root,
        in_place=work.in_place,
        mode=work.mode,
        window=work.window,
        array=contender.arrays.framework,
        device=contender.arrays.device.kind,
        source="anycomm",
        statistic=MEDIAN_OF_SLOWEST,
    )
    if settings.groups > 1 and work.op != "matrix":
        result.groups, result.group_mode = settings.groups, settings.group_mode
    if settings.pair:
        result.pair = Pair(op=settings.pair, bytes=point.partner(settings.pair).nbytes)
    if settings.compute:
        size, count = settings.compute_size, settings.compute_count
        result.compute = Compute(kind=settings.compute, size=size, count=count)
    if work.bitwidth:
        wire = point.elements * point.entry.base.blocks(point.ranks) * work.bitwidth // 8
        result.quantisation = Quantisation(bitwidth=work.bitwidth, wire_bytes=wire)
    return result


def set_timing(result: Result, timing: Timing) -> None:
    """Give a result its times, and the bandwidths that follow from them."""
    vars(result).update(vars(timing))
    op, ranks, time_us = str(result.op), result.ranks or 1, timing.time_us
    if not result.bytes or not time_us:
        return
    result.algbw, result.busbw = algbw, busbw = bandwidths(op, ranks, result.bytes, time_us)
    if pair := result.pair:
        pair.time_us = time_us
        pair.algbw, pair.busbw = bandwidths(pair.op, ranks, pair.bytes or 0, time_us)
        pair.sum_algbw, pair.sum_busbw = algbw + pair.algbw, busbw + pair.busbw


def overlap(communicate: float, compute: float, both: float) -> float:
    return min(max((communicate + compute - both) / min(communicate, compute), 0.0), 1.0)


class Series:
    """One contender's measurement at one point. Building it is collective.

    `probes["main"]` gives the result's time. The other probes time its parts, or the baseline.
    """

    def __init__(
        self, session: Session, point: Point, contender: Contender, buffers: Buffers
    ) -> None:
        self._control, self._point, self._contender = session.control, point, contender
        self._buffers, self._comms = buffers, contender.communicators.of(point.entry)
        self._finish = contender.finish([*self._comms, contender.communicators.pair])
        self.result = empty_result(session, point, contender)
        self._wrong: dict[str, int] = {}
        self._window = (point.work.window or 1) if point.work.mode == "async" else 1
        self._checked: dict[str, Action] = {}
        self.probes: dict[str, Probe] = {}
        if point.work.mode == "async" or buffers.pair or buffers.compute:
            self._add_queued()
        else:
            self._add_blocking()
        if session.settings.baseline:
            self._add_baseline()

    def _add(self, name: str, action: Action, once: Action | None = None) -> None:
        """Add a probe for `action`. `once` makes a single call, whose result is validated."""
        task = self._buffers.tasks[0]
        # An exchange between two ranks keeps them in step by itself; a barrier would add its skew.
        before = (
            nothing if self._point.entry.two_ranks else self._contender.communicators.world.barrier
        )
        call = then_wait(action, self._finish)
        self.probes[name] = Probe(call, before, task.units * self._window, task.timed)
        if once:
            self._checked[name] = then_wait(once, self._finish)

    def _add_blocking(self) -> None:
        comms, (_, communicators, arrays, _) = self._comms, self._contender
        if self._point.work.op == "pipeline":
            comms = [communicators.stage(comm, arrays) for comm in comms]
        turns = [task.calls(comm) for task, comm in zip(self._buffers.tasks, comms, strict=True)]
        action = rotating([fused(*calls) for calls in turns])
        self._add("main", action, action)
        if self._point.work.bitwidth:
            for name, calls in zip(_STEPS, zip(*turns, strict=True), strict=True):
                self._add(name, rotating([fused(call) for call in calls]))

    def _add_queued(self) -> None:
        buffers, (_, communicators, arrays, stream) = self._buffers, self._contender
        turns = zip(buffers.tasks, self._comms, strict=True)
        start = rotating([fused(task.start(comm)) for task, comm in turns])
        if buffers.pair:
            start = start_both(
                start, on_stream(fused(buffers.pair.start(communicators.pair)), arrays, stream)
            )
        if buffers.compute:
            start = on_stream(start, arrays, stream)
            self._add("communicate", queued(start, self._window))
            self._add("compute", queued(buffers.compute, self._window))
            start = start_both(start, buffers.compute)
        # Repeating a call in place would feed it its own result.
        repeats = 1 if self._point.work.in_place or len(self._comms) > 1 else self._window
        self._add("main", queued(start, self._window), queued(start, repeats))

    def _add_baseline(self) -> None:
        turns = [task.baseline(c) for task, c in zip(self._buffers.tasks, self._comms, strict=True)]
        lacking = np.array([any(None in actions for actions in turns)])
        if self._control.all_reduce(lacking, "max")[0]:
            return
        once = rotating([fused(*map(Call, filter(None, actions))) for actions in turns])
        action = once if self._window == 1 else fused(*[Call(once)] * self._window)
        # Each library hands objects back in its own way, so those go unchecked.
        self._add("baseline", action, None if self._point.work.op.endswith("_object") else once)

    def record_path(self) -> None:
        """Make a call on each communicator, which connects it, and record the path it took."""
        self._finish()  # a side stream doesn't wait for the buffers to be filled
        for _ in self._comms:
            self._checked["main"]()
        known = self._control.rank == 0 and self._point.work.op != "pipeline"  # a stage has its own
        path = _introspect.last_path(self._comms[0]) if known else None
        self.result.path = self._control.broadcast_object(path)

    def validate(self) -> None:
        """Run once on each communicator, from fresh data, and count the wrong elements."""
        for name, once in self._checked.items():
            self._wrong[name] = self._wrong_after(once)
            if name == "main":
                self._record_error()

    def _wrong_after(self, once: Action) -> int:
        buffers, counts = self._buffers, [0]
        run_or_skip(self._control, buffers.reset)
        self._finish()
        returned = [once() for _ in buffers.tasks]

        def count() -> None:
            counts.extend(t.wrong(got) for t, got in zip(buffers.tasks, returned, strict=True))
            counts.append(buffers.pair.wrong(()) if buffers.pair else 0)

        run_or_skip(self._control, count)
        return int(self._control.all_reduce(np.array([sum(counts)]))[0])

    def _record_error(self) -> None:
        errors = [task.error for task in self._buffers.tasks if isinstance(task, Quantised)]
        if self.result.quantisation:
            worst = self._control.all_reduce(np.nan_to_num([max(errors)], nan=np.inf), "max")
            self.result.quantisation.max_error = float(worst[0])

    def make_result(self, timings: dict[str, Timing]) -> Result:
        result = self.result
        set_timing(result, timings["main"])
        result.wrong = self._wrong.get("main")
        times = {name: timing.time_us or 0.0 for name, timing in timings.items()}
        if library := timings.get("baseline"):
            ratio = result.over(library, same_run=True)
            result.baseline = Baseline(**asdict(library), wrong=self._wrong.get("baseline"))
            result.baseline.ratio, result.baseline.ratio_ci = ratio
        if work := result.compute:
            parts = times["communicate"], times["compute"], times["main"]
            work.communicate_us, work.compute_us, work.both_us = parts
            work.overlap = overlap(*parts)
        if steps := result.quantisation:
            steps.quantise_us, steps.communicate_us, steps.dequantise_us = map(times.get, _STEPS)
        return result
