"""Gives a backend contiguous buffers in memory it can address, whatever arrays the call has."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anycomm._arrays import adapter_named, dense, new_array, raw, read_into, shaped_like
from anycomm._device import CPU
from anycomm._lib.arguments import Operand
from anycomm._lib.engine import Engine
from anycomm._lib.link import Link
from anycomm._lib.spaces import HOST, DeviceSpace, Space
from anycomm._lib.tasks import Steps, Task, after
from anycomm._native import buffer as native
from anycomm._native.buffer import Buffer, View
from anycomm._native.recorder import Call


class Staging:
    """One call's arrays. `whole` is false if the core will compute on the buffers itself."""

    __slots__ = ("_engine", "_homes", "_returns", "held", "space", "staged")

    def __init__(self, engine: Engine, link: Link, views: Sequence[View], whole: bool) -> None:
        self._engine = engine
        self.space: Space = HOST
        self.staged = False
        self.held: list[object] = [views]
        self._homes: dict[object, DeviceSpace] = {}
        self._returns: list[tuple[Operand, Buffer, View, DeviceSpace | None]] = []
        device = engine.device
        if device == CPU or not link.backend.addresses(device):
            return
        there = [view for view in views if view.device == device]
        if (whole and there and len(there) == len(views)) or not link.backend.addresses(CPU):
            assert engine.arrays
            adapter = there[0].kind.adapter if there else adapter_named(engine.arrays)
            self.space = self._homes[adapter, device] = DeviceSpace(adapter, device, link)

    def _home(self, view: View) -> DeviceSpace:
        """The stream that a device array's own framework is on."""
        key = view.kind.adapter, view.device
        if key not in self._homes:
            self._homes[key] = DeviceSpace(*key)
        return self._homes[key]

    def _after(self, home: DeviceSpace) -> None:
        if home.stream != self.space.stream:
            home.mark().order(self.space.stream)

    def source(self, view: View) -> Buffer:
        space = self.space
        if not view.buffer.nbytes or (view.contiguous and view.device == CPU and space is HOST):
            return view.buffer
        self.staged |= view.device != space.device
        if view.device != CPU and space is not HOST:
            home = self._home(view)
            if not view.contiguous:
                with home.current():
                    view = dense(view)
            self._after(home)
            data = view.buffer
        elif view.contiguous and view.device == CPU:
            data = space.upload(view.buffer)
        else:
            data = native.allocate(view.buffer.nbytes)
            read_into(data, view)
            data = space.upload(data)
        self.held.append(data)
        return data

    def target(self, operand: Operand, keep: bool = False) -> Buffer:
        """Where to write the operand. With `keep` it starts with the operand's values."""
        view, space = operand.view, self.space
        view.kind.adapter.written(operand.array)
        if not view.buffer.nbytes:
            return view.buffer
        home = None if view.device == CPU else self._home(view)
        flat = view
        if home is not None and not view.contiguous:
            with home.current():
                adapter = view.kind.adapter
                flat = (
                    dense(view) if keep else new_array(adapter, view.shape, view.dtype, view.device)
                )
        if keep or (flat.contiguous and flat.device == space.device):
            data = self.source(flat)
        else:
            self.staged |= view.device != space.device
            data = space.allocate(view.buffer.nbytes)
        if data is not view.buffer or view.array is not operand.array or home is not None:
            self._returns.append((operand, data, flat, home))
            self.held.append((data, flat))
        return data

    def deliver(self) -> Steps[None]:
        """Carry the results to the caller's arrays, and order their streams after the work."""
        space = self.space
        returns, self._returns = self._returns, []
        if isinstance(space, DeviceSpace):
            for other in self._homes.values():
                if other.stream != space.stream:
                    space.mark().order(other.stream)
        for operand, data, flat, home in returns:
            view = operand.view
            if home is None:
                data = yield from space.download(data)
                if view.contiguous:
                    native.copy(view.buffer, data)
                else:
                    strided = raw(view)
                    np.copyto(strided, shaped_like(data, strided))
                if view.array is not operand.array:
                    view.kind.adapter.assign(operand.array, view.array)
                continue
            if data is not flat.buffer:
                home.copy(flat.buffer, data)
            if flat.array is not operand.array:
                with home.current():
                    view.kind.adapter.assign(operand.array, flat.array)
            elif data is flat.buffer and self._engine.stream_ordered:
                continue
            if not self._engine.stream_ordered:
                yield from home.settle()  # `wait` may be called on another stream
            elif home.stream != space.stream:
                self._after(home)

    def execute(
        self,
        calls: list[Call],
        steps: Steps[Any],
        async_op: bool,
        timeout: float | None,
        nbytes: int,
    ) -> Any:
        """Run a call's steps, and give its result or, with `async_op`, its Work."""
        engine = self._engine
        if self.staged:
            engine.path = "staged"
        if not engine.direct(async_op):
            collective = calls[0].lane == -1
            task = engine.submit(calls, steps, timeout, nbytes, self)
            if collective:
                engine.last_collective = None if task.finished else task
            return task if async_op else task.wait()
        result = engine.run(calls, steps, timeout, nbytes, self)
        if not engine.stream_ordered:
            return result
        task = self._hold(calls, result, timeout)
        return task if async_op else result

    def _hold(self, calls: list[Call], result: Any, timeout: float | None) -> Task:
        """A task that keeps the buffers, and minds the deadline, until the device is done."""
        space, homes = self.space, list(self._homes.values())
        assert isinstance(space, DeviceSpace)
        event = space.mark()
        completion = space.completion(event)

        def order() -> None:
            for home in homes:
                stream = home.adapter.current_stream(home.device)
                if stream != space.stream:
                    event.order(stream)

        limit = self._engine.timeout if timeout is None else timeout
        task = self._engine.submit(calls, after(completion, result), limit, 0, self)
        task.result, task.order, task.stream = result, order, space.stream
        return task
