"""What a case works with on one rank: a communicator, data, and a place to record what is wrong."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from anycomm import _arrays, _introspect
from anycomm._device import Device
from anycomm._dtypes import DTYPES, numpy_dtype
from anycomm.harness.conformance import _data
from anycomm.harness.conformance._guarded import Guarded, blank, has_views
from anycomm.harness.conformance._link import Link
from anycomm.harness.operations import Array, Shape

Errors = type[Exception] | tuple[type[Exception], ...]


class SkipError(Exception):
    """The case doesn't apply, for the reason given. Every rank must raise it."""


@dataclass
class Record:
    """One rank's account of a case."""

    doing: str = "the start of the case"
    wrong: str | None = None


@cache
def dtypes_of(framework: str, device: Device) -> tuple[str, ...]:
    found = []
    for dtype in DTYPES:
        with contextlib.suppress(TypeError):
            _arrays.adapter_named(framework).empty((1,), dtype, device)
            found.append(dtype)
    return tuple(found)


@dataclass
class Trial:
    comm: Any
    link: Link
    record: Record
    key: tuple[int, ...]
    """Seeds the data. Equal on the ranks of `comm`."""
    framework: str
    frameworks: tuple[str, ...]
    """All that the run covers."""
    load: Callable[[str], str | None]
    """Imports a framework on every rank, or gives the reason why it can't be used."""
    init: Callable[..., Any]
    """Another communicator on this backend. Call it before anything that can fail."""
    _serial: list[int] = field(default_factory=lambda: [0])

    @property
    def rank(self) -> int:
        return int(self.comm.rank)

    @property
    def size(self) -> int:
        return int(self.comm.size)

    @property
    def ranks(self) -> list[int]:
        return list(range(self.size))

    @property
    def last(self) -> int:
        return self.size - 1

    @property
    def next(self) -> int:
        return (self.rank + 1) % self.size

    @property
    def previous(self) -> int:
        return (self.rank - 1) % self.size

    @property
    def on_host(self) -> bool:
        return bool(self.comm.device == "cpu")

    @property
    def stream_ordered(self) -> bool:
        return _introspect.stream_ordered(self.comm)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return dtypes_of(self.framework, self.comm.device)

    def has_views(self, dtype: str = "float32") -> bool:
        return has_views(self.framework, self.comm.device, numpy_dtype(dtype))

    def skip_if(self, condition: object, reason: str) -> None:
        if condition:
            raise SkipError(reason)

    def needs_views(self) -> None:
        self.skip_if(not self.has_views(), f"{self.framework} has no views")

    def using(self, framework: str) -> "Trial":
        if reason := self.load(framework):
            raise SkipError(reason)
        return dataclasses.replace(self, framework=framework)

    def on(self, comm: Any, salt: int) -> "Trial":
        """This trial on another communicator, with data of its own."""
        return dataclasses.replace(self, comm=comm, key=(*self.key, salt), _serial=[0])

    @contextlib.contextmanager
    def split(self, color: int, key: int | None = None) -> Iterator["Trial"]:
        self.doing(f"split({color}, {key})")
        with self.comm.split(color, key) as comm:
            yield self.on(comm, 1000 * self.serial() + abs(color))
            self.doing("close() of a subgroup")

    # Data. All ranks of `comm` must draw it in the same order.

    def serial(self) -> int:
        self._serial[0] += 1
        return self._serial[0]

    def source(self) -> Callable[..., Array]:
        """Fresh data: `source(rank, shape, dtype, reduction)` is the same wherever it is called."""
        key = (*self.key, self.serial())

        def draw(rank: int, shape: Shape, dtype: str, reduction: str | None = None) -> Array:
            self.skip_if(dtype not in self.dtypes, f"{self.framework} has no {dtype}")
            return _data.values((*key, rank), shape, dtype, reduction, self.size)

        return draw

    def guarded(self, content: Array, layout: str = "contiguous") -> Guarded:
        aligned = self._serial[0] % 2 == 0
        return Guarded(content, self.framework, self.comm.device, layout, aligned=aligned)

    def blank(self, shape: Shape, dtype: str, layout: str = "contiguous") -> Guarded:
        return self.guarded(blank(shape, numpy_dtype(dtype)), layout)

    def array(self, shape: Shape = (4,), dtype: str = "float32") -> Any:
        """An array whose values don't matter."""
        return self.blank(shape, dtype).array

    # Findings. A wrong value doesn't stop the case, so that the ranks stay in step.

    def doing(self, call: str, patience: float | None = None) -> None:
        if self.size != self.link.size or self.rank != self.link.rank:
            call += f" as rank {self.rank} of a subgroup of {self.size}"
        self.record.doing = call
        self.link.note(call, patience)

    def require(self, condition: object, problem: str) -> bool:
        if not condition and self.record.wrong is None:
            self.record.wrong = f"{self.record.doing}: {problem}"
        return bool(condition)

    def equal(self, got: object, expected: object, what: str = "the result") -> None:
        if type(got) is not type(expected) or got != expected:
            self.require(False, f"{what} is {got!r:.200}, expected {expected!r:.200}")

    def holds(
        self,
        guarded: Guarded,
        what: str,
        expected: Array | None = None,
        tolerance: Array | None = None,
    ) -> None:
        fault = guarded.fault(expected, tolerance)
        self.require(fault is None, f"{what} {fault}")

    def matches(
        self,
        array: Any,
        expected: Array,
        what: str = "the result",
        tolerance: Array | None = None,
        *,
        device: str | None = None,
    ) -> None:
        """For an array that the call made."""
        if not self.require(array is not None, f"{what} is None"):
            return
        self.equal(_arrays.framework_of(array), self.framework, f"the framework of {what}")
        found = _arrays.describe(array).device
        self.equal(str(found), str(device or self.comm.device), f"the device of {what}")
        fault = _data.difference(_arrays.to_numpy(array), expected, tolerance)
        self.require(fault is None, f"{what} {fault}")

    def raises(self, errors: Errors, call: str, action: Callable[[], object]) -> Any:
        """The error, or None if there was none. One of another type ends the case."""
        self.doing(call)
        try:
            action()
        except errors as error:
            return error
        names = [kind.__name__ for kind in (errors if isinstance(errors, tuple) else (errors,))]
        self.require(False, f"it returned, and should have raised {' or '.join(names)}")
        return None

    # The side channel, for a trial on all the ranks.

    def hear(self, topic: str, ranks: list[int], seconds: float = math.inf) -> list[int]:
        """Which of those ranks have told `topic`. Makes no call on any communicator."""
        return list(self.link.hear(topic, ranks, seconds))
