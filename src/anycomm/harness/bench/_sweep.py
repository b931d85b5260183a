"""Runs every workload at every size."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anycomm._device import CPU
from anycomm.harness.bench import _environment, _memory
from anycomm.harness.bench._matrix import survey
from anycomm.harness.bench._memory import SkipError, together
from anycomm.harness.bench._rounds import interleave
from anycomm.harness.bench._series import Series, blank
from anycomm.harness.bench._session import Contender, Session, SetupError, opened
from anycomm.harness.bench._settings import Settings
from anycomm.harness.bench._stock import Point, Stock, require_room
from anycomm.harness.results import Result, Run


class Progress(NamedTuple):
    run: Run
    """The results so far."""
    done: int
    total: int
    curve_done: bool
    """Whether the latest results are their workload's last."""


def bench(
    backends: Any = None, *, progress: Callable[[Progress], object] | None = None, **options: Any
) -> Run:
    """Measure backends side by side. Every rank calls it, and every rank gets the results.

    `backends` is a name, a Communicator, or a list of those; None is `anycomm.init`'s choice.
    `options` are those of `anycomm bench`, as `Settings` lists them. `progress` is called before
    the first size and after each. Ctrl-C gives the results so far, with `stopped` set.
    """
    if isinstance(backends, str):
        backends = backends.split(",")
    given = list(backends) if isinstance(backends, Sequence) else [backends]
    if not given:
        raise ValueError("bench needs at least one backend; None picks the default")
    settings, run = Settings(**options), Run(results=[])
    try:
        fill(run, given, settings, progress)
    except KeyboardInterrupt:
        run.stopped = "interrupted"
    return run


def fill(
    run: Run,
    backends: Sequence[Any],
    settings: Settings,
    progress: Callable[[Progress], object] | None,
    *,
    optional: bool = False,
) -> None:
    """Add results to `run` as they are taken, so that the caller has them whatever happens."""
    tell = progress or (lambda _: None)
    with opened(backends, settings, optional) as session:
        contenders = session.contenders
        run.settings = {k: v if _plain(v) else list(v) for k, v in asdict(settings).items()}
        run.environment = session.control.broadcast_object(
            _environment.describe(
                session.places,
                [contender.channels.world.backend for contender in contenders],
                [contender.arrays.framework for contender in contenders],
            )
        )
        curves = _curves(session)
        done, total = 0, sum(map(len, curves))
        tell(Progress(run, done, total, False))
        for curve in curves:
            for point in curve:
                run.results += _measure(session, point)
                done += 1
                tell(Progress(run, done, total, point is curve[-1]))


def _plain(value: object) -> bool:
    return isinstance(value, str) or not isinstance(value, Sequence)


def _curves(session: Session) -> list[list[Point]]:
    settings, curves = session.settings, []
    sizes = settings.byte_sizes()
    allowance = 0 if sizes else _allowance(session)
    for work in settings.workloads(session.group_size):
        near = partial(Point.near, work, session.size_for(work))
        points = map(near, sizes or [_largest(session, near, allowance)])
        curves.append(list(dict.fromkeys(points)))
    return curves


def _allowance(session: Session) -> int:
    """`mem_factor` of the free memory of the rank that has least."""
    rooms = []
    for device in {contender.arrays.device for contender in session.contenders}:
        room = _memory.host_room(session.sharers) if device == CPU else _memory.device_room(device)
        rooms.append(-1 if room is None else room)
    least = int(session.control.all_reduce(np.array([min(rooms)]), "min")[0])
    if least < 0:
        raise SetupError("mem-factor can't read this device's free memory; give the size with -e")
    return int(least * (session.settings.mem_factor or 1))


def _largest(session: Session, near: Callable[[int], Point], allowance: int) -> int:
    sizes = range(1, allowance + 1)
    return bisect.bisect_right(sizes, allowance, key=lambda size: near(size).footprint(session))


def _measure(session: Session, point: Point) -> list[Result]:
    control, contenders = session.control, session.contenders
    stocks, reasons = {}, {}
    try:
        together(control, partial(require_room, session, point))
        for arrays in dict.fromkeys(contender.arrays for contender in contenders):
            stocks[arrays] = Stock()
            try:
                together(control, partial(stocks[arrays].build, session, point, arrays))
            except SkipError as error:
                reasons[arrays] = str(error)
                del stocks[arrays]
        entrants = [(each, stocks[each.arrays]) for each in contenders if each.arrays in stocks]
        found = iter((survey if point.work.op == "matrix" else _race)(session, point, entrants))
    except SkipError as error:
        reasons = {each.arrays: str(error) for each in contenders} | reasons
    results = []
    for contender in contenders:
        reason = reasons.get(contender.arrays)
        results.append(blank(session, point, contender) if reason else next(found))
        results[-1].skipped = reason
    return results


def _race(
    session: Session, point: Point, entrants: Sequence[tuple[Contender, Stock]]
) -> list[Result]:
    settings = session.settings
    rivals = [Series(session, point, *entrant) for entrant in entrants]
    for series in rivals:
        series.note_path()
    probes = [probe for series in rivals for probe in series.probes.values()]
    timings = iter(interleave(session.control, probes, settings.effort))
    if settings.validate:  # afterwards, to catch what only use brings out
        for series in rivals:
            series.validate()
    return [series.conclude({name: next(timings) for name in series.probes}) for series in rivals]
