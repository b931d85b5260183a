"""The context of a case on one rank: its communicator, test data and expectations."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from anycomm import _arrays, _introspect
from anycomm._core.view import new_array
from anycomm._device import Device
from anycomm._dtypes import DTYPES, FLOAT8, numpy_dtype
from anycomm.harness.conformance import _data
from anycomm.harness.conformance._connection import RunnerConnection
from anycomm.harness.conformance._guarded import GuardedArray, blank, has_views
from anycomm.harness.operations import Array, Shape

Errors = type[Exception] | tuple[type[Exception], ...]


class SkipError(Exception):
    """The case doesn't apply, for the reason given. Every rank must raise it."""


@dataclass
class CaseState:
    """The step that this rank has reached in a case, and its first failed expectation."""

    step: str = "the start of the case"
    failure: str | None = None


@cache
def _has_float8(framework: str, device: Device, dtype: str) -> bool:
    try:
        new_array(_arrays.adapter_named(framework), (1,), dtype, device)
    except Exception:  # an adapter that knows nothing of float8 may fail in any way
        return False
    return True


@cache
def dtypes_of(framework: str, device: Device) -> tuple[str, ...]:
    found = []
    for dtype in DTYPES:
        with contextlib.suppress(TypeError):
            _arrays.adapter_named(framework).empty((1,), dtype, device)
            found.append(dtype)
    return tuple(found)


@dataclass
class Context:
    comm: Any
    runner: RunnerConnection
    state: CaseState
    key: tuple[int, ...]
    """Seeds the data. Equal on the ranks of `comm`."""
    framework: str
    frameworks: tuple[str, ...]
    """All the frameworks that the run covers."""
    load: Callable[[str], str | None]
    """Imports a framework on every rank, or gives the reason why it can't be used."""
    init: Callable[..., Any]
    """Opens another communicator on this backend. Call it before anything that can fail."""
    own: Callable[[Any], Any]
    """Gives back a communicator that the case has made, which will be closed if the case fails."""
    timeout: float
    """The seconds after which a call counts as hung."""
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
    def supervised(self) -> bool:
        return _introspect.supervised(self.comm)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return dtypes_of(self.framework, self.comm.device)

    @property
    def float8_dtypes(self) -> tuple[str, ...]:
        return tuple(filter(partial(_has_float8, self.framework, self.comm.device), FLOAT8))

    @property
    def immutable(self) -> bool:
        return _arrays.adapter_named(self.framework).immutable

    def has_views(self, dtype: str = "float32") -> bool:
        return has_views(self.framework, self.comm.device, numpy_dtype(dtype))

    def skip_if(self, condition: object, reason: str) -> None:
        if condition:
            raise SkipError(reason)

    def needs_views(self) -> None:
        self.skip_if(not self.has_views(), f"{self.framework} has no views")

    def with_framework(self, framework: str) -> "Context":
        if reason := self.load(framework):
            raise SkipError(reason)
        return dataclasses.replace(self, framework=framework)

    def with_each_framework(self) -> list["Context"]:
        """A context for each framework that the run covers and that can be used."""
        return [self.with_framework(name) for name in self.frameworks if not self.load(name)]

    def with_comm(self, comm: Any, salt: int) -> "Context":
        """This context on another communicator, with different data."""
        return dataclasses.replace(self, comm=comm, key=(*self.key, salt), _serial=[0])

    @contextlib.contextmanager
    def split(self, color: int, key: int | None = None) -> Iterator["Context"]:
        self.step(f"split({color}, {key})")
        with self.comm.split(color, key) as comm:
            yield self.with_comm(comm, 1000 * self.serial() + abs(color))
            self.step("close() of a subgroup")

    # Data. All ranks of `comm` must draw it in the same order.

    def serial(self) -> int:
        self._serial[0] += 1
        return self._serial[0]

    def new_data(self) -> Callable[..., Array]:
        """A new generator `draw(rank, shape, dtype, reduction)`, which is the same on all ranks."""
        key = (*self.key, self.serial())

        def draw(rank: int, shape: Shape, dtype: str, reduction: str | None = None) -> Array:
            known = self.float8_dtypes if dtype in FLOAT8 else self.dtypes
            self.skip_if(dtype not in known, f"{self.framework} has no {dtype}")
            return _data.values((*key, rank), shape, dtype, reduction, self.size)

        return draw

    def guarded(self, content: Array, layout: str = "contiguous") -> GuardedArray:
        aligned = self._serial[0] % 2 == 0
        return GuardedArray(content, self.framework, self.comm.device, layout, aligned=aligned)

    def blank(self, shape: Shape, dtype: str, layout: str = "contiguous") -> GuardedArray:
        return self.guarded(blank(shape, numpy_dtype(dtype)), layout)

    def array(self, shape: Shape = (4,), dtype: str = "float32") -> Any:
        """An array whose values don't matter."""
        return self.blank(shape, dtype).array

    # Expectations. A failed one doesn't stop the case, so that the ranks stay in step.

    def step(self, call: str, hang_timeout: float | None = None) -> None:
        """Name the next call, for the report of a failure, hang or crash."""
        if self.size != self.runner.size or self.rank != self.runner.rank:
            call += f" as rank {self.rank} of a subgroup of {self.size}"
        self.state.step = call
        self.runner.report_step(call, hang_timeout)

    def expect(self, condition: object, problem: str) -> bool:
        if not condition and self.state.failure is None:
            self.state.failure = f"{self.state.step}: {problem}"
        return bool(condition)

    def expect_equal(self, got: object, expected: object, what: str = "the result") -> None:
        if type(got) is not type(expected) or got != expected:
            self.expect(False, f"{what} is {got!r:.200}, expected {expected!r:.200}")

    def expect_memory(
        self,
        guarded: GuardedArray,
        what: str,
        expected: Array | None = None,
        tolerance: Array | None = None,
    ) -> None:
        """Check an array that the case made: its values, and that its guard bytes are intact."""
        fault = guarded.fault(expected, tolerance)
        self.expect(fault is None, f"{what} {fault}")

    def expect_array(
        self,
        array: Any,
        expected: Array,
        what: str = "the result",
        tolerance: Array | None = None,
        *,
        device: str | None = None,
    ) -> None:
        """Check an array that the call made: its framework, device and values."""
        if not self.expect(array is not None, f"{what} is None"):
            return
        self.expect_equal(_arrays.framework_of(array), self.framework, f"the framework of {what}")
        found = _arrays.describe(array).device
        self.expect_equal(str(found), str(device or self.comm.device), f"the device of {what}")
        fault = _data.difference(_arrays.to_numpy(array), expected, tolerance)
        self.expect(fault is None, f"{what} {fault}")

    def expect_filled(
        self,
        result: Any,
        target: GuardedArray,
        expected: Array,
        what: str = "the result",
        tolerance: Array | None = None,
    ) -> None:
        """Check a destination. An immutable one stays as it was, and the result is a new array."""
        if self.immutable:
            self.expect_array(result, expected, what, tolerance)
            self.expect_memory(target, "an immutable array")
        else:
            self.expect_memory(target, what, expected, tolerance)

    def expect_raises(self, errors: Errors, call: str, action: Callable[[], object]) -> Any:
        """Run `action` and return its error; None if it raised none. Other types end the case."""
        self.step(call)
        try:
            action()
        except errors as error:
            return error
        names = [kind.__name__ for kind in (errors if isinstance(errors, tuple) else (errors,))]
        self.expect(False, f"it returned, and should have raised {' or '.join(names)}")
        return None

    # The side channel through the runner. Only for a context whose `comm` has all the ranks.

    def wait_for(self, topic: str, ranks: list[int], seconds: float = math.inf) -> list[int]:
        """Wait for `ranks` to publish `topic`, and return those that did. Uses no communicator."""
        return list(self.runner.wait_for(topic, ranks, seconds))
