"""The buffers for one workload at one size."""

from dataclasses import dataclass, replace

from anycomm._device import CPU
from anycomm._dtypes import ITEMSIZE, reductions_of
from anycomm.harness.bench import _memory
from anycomm.harness.bench._collectives import Collective
from anycomm.harness.bench._compose import gemm
from anycomm.harness.bench._data import Arrays
from anycomm.harness.bench._memory import SkipError
from anycomm.harness.bench._quantise import INT8_MAX, Quantised
from anycomm.harness.bench._session import Session
from anycomm.harness.bench._sizes import size_text
from anycomm.harness.bench._task import Idle, Spec, Task, Workload
from anycomm.harness.bench._timing import Action
from anycomm.harness.bench.catalog import CATALOG, Entry

# Validation makes two temporary copies of the largest buffer, and a library may need one for
# scratch.
_SPARE_COPIES = 3


@dataclass(frozen=True)
class Point:
    """A workload at one size."""

    work: Workload
    ranks: int
    elements: int
    """The number of elements in a block."""

    @classmethod
    def near(cls, work: Workload, ranks: int, nbytes: int) -> "Point":
        """The point nearest below `nbytes` with whole elements in a block, and at least one."""
        one = cls(work, ranks, 1)
        return replace(one, elements=max(1, nbytes // one.nbytes) if one.entry.sized else 0)

    @property
    def entry(self) -> Entry:
        return CATALOG[self.work.op]

    @property
    def nbytes(self) -> int:
        return self._block * self.entry.base.blocks(self.ranks)

    @property
    def _block(self) -> int:
        return self.elements * ITEMSIZE[self.work.dtype or "uint8"]

    def partner(self, op: str) -> "Point":
        """The point for the second collective of a pair, at the same size."""
        base, work = CATALOG[op].base, self.work
        reduction = work.reduction or reductions_of(str(work.dtype))[0]
        other = Workload(
            op,
            work.dtype,
            reduction if base.reduces else None,
            (work.root or 0) if base.rooted else None,
            base.in_place,
        )
        return Point.near(other, self.ranks, self.nbytes)

    def footprint(self, session: Session) -> int:
        """The bytes that measuring it takes on a rank, at most."""
        settings = session.settings
        turns = settings.groups if settings.group_mode == "rotate" else 1
        held = self._block * self.entry.blocks_held(self.ranks) * turns
        if self.work.bitwidth:
            held *= 2
        if settings.pair:
            other = self.partner(settings.pair)
            held += other._block * other.entry.blocks_held(self.ranks)
        kinds = len({contender.arrays for contender in session.contenders})
        return held * kinds + _SPARE_COPIES * self.nbytes


class Buffers:
    """Buffers shared by contenders that use the same arrays. Building them doesn't communicate."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        """One for each communicator in the rotation."""
        self.pair: Task | None = None
        self.compute: Action | None = None

    def build(self, session: Session, point: Point, arrays: Arrays) -> None:
        settings, work = session.settings, point.work
        _skip_if_impossible(point, arrays)
        for turn, comm in enumerate(session.contenders[0].communicators.of(point.entry)):
            rank = 0 if comm is None else comm.rank
            spec = Spec(work, point.elements, rank, point.ranks, arrays, turn)
            task = Idle if comm is None else Quantised if work.bitwidth else point.entry.task
            self.tasks.append(task(spec))
        if settings.pair:
            other = point.partner(settings.pair)
            spec = replace(spec, work=other.work, elements=other.elements, seed=spec.seed + 1)
            self.pair = Collective(spec)
        if settings.compute:
            self.compute = gemm(arrays, settings.compute_size, settings.compute_count)
        self.reset()

    def reset(self) -> None:
        for task in filter(None, [*self.tasks, self.pair]):
            task.reset()


def _skip_if_impossible(point: Point, arrays: Arrays) -> None:
    work = point.work
    if point.ranks < 2 and (point.entry.two_ranks or work.op in ("matrix", "pipeline")):
        raise SkipError("it needs at least two ranks; add -n 2")
    if work.bitwidth == 8 and work.reduction in ("sum", "avg") and point.ranks > INT8_MAX:
        raise SkipError(f"int8 can't hold a sum over more than {INT8_MAX} ranks")
    try:
        arrays.empty((1,), work.dtype or "uint8")
    except TypeError as error:
        raise SkipError(str(error)) from None


def require_memory(session: Session, point: Point) -> None:
    """Skip a point too large for host memory: Linux kills the process, where a device raises."""
    on_host = any(contender.arrays.device == CPU for contender in session.contenders)
    need = point.footprint(session) if on_host else 2 * point.nbytes
    free = _memory.host_free_bytes(session.ranks_on_host)
    if need > free:
        raise SkipError(
            f"rank {session.control.rank} would run out of memory: it needs {size_text(need)}, "
            f"and has {size_text(free)}"
        )
