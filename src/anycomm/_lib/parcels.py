"""Turns objects into a pickle plus the memory of their arrays, and back."""

import contextlib
import math
import pickle
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from anycomm import _arrays
from anycomm._device import CPU, Device
from anycomm._dtypes import ITEMSIZE
from anycomm._native import buffer as native
from anycomm._native.buffer import View

INLINE_BYTES = 32 << 10
"""Smaller arrays are appended to the pickle, since a message of their own would cost more."""

Entry = tuple[str | None, str, tuple[int, ...], bool, bool]
"""An array's framework (None for bare bytes), dtype, shape, whether it was on a device, and
whether it requires a gradient."""


class Parcel:
    """`body` is the pickle, the entries' own pickle, and the small arrays, end to end."""

    __slots__ = ("body", "entries_bytes", "large", "pickle_bytes")

    def __init__(self, data: bytes, entries: list[Entry], views: list[View]) -> None:
        self.body: bytes | bytearray = data
        self.pickle_bytes, self.entries_bytes = len(data), 0
        self.large: list[View] = []
        if not entries:
            return
        listed = pickle.dumps(entries, 5)
        self.entries_bytes = len(listed)
        self.large = [view for view in views if view.buffer.nbytes >= INLINE_BYTES]
        small = [view for view in views if view.buffer.nbytes < INLINE_BYTES]
        start = len(data) + len(listed)
        self.body = bytearray(start + sum(view.buffer.nbytes for view in small))
        self.body[: len(data)], self.body[len(data) : start] = data, listed
        body = native.wrap(self.body)
        for view in small:
            _arrays.read_into(body[start : start + view.buffer.nbytes], view)
            start += view.buffer.nbytes


def _same(array: Any) -> Any:
    """Unpickling puts the rebuilt array where its out-of-band buffer would go."""
    return array


@cache
def _is_array(kind: type) -> bool:
    return _arrays.claimant(kind) is not None


class _Packer(pickle.Pickler):
    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.entries: list[Entry] = []
        self.views: list[View] = []
        self._token: pickle.PickleBuffer | None = None
        self.write = self.chunks.append
        super().__init__(self, 5, buffer_callback=self._take)

    def reducer_override(self, obj: Any) -> Any:
        if not _is_array(type(obj)):  # type: ignore[arg-type]
            return NotImplemented
        kind = native.kind(obj)
        if not kind.adapter.is_plain(obj):
            return NotImplemented
        try:
            view = _arrays.view_of(obj)
        except TypeError:  # a dtype of which only its framework knows
            return NotImplemented
        self._add(view, kind.name, kind.adapter.requires_grad(obj))
        self._token = pickle.PickleBuffer(bytearray())
        return _same, (self._token,)

    def _add(self, view: View, framework: str | None, grad: bool) -> None:
        self.entries.append((framework, view.dtype, view.shape, view.device != CPU, grad))
        self.views.append(view)

    def _take(self, buffer: pickle.PickleBuffer) -> bool:
        """False sends it out of band."""
        if buffer is self._token:
            return False
        data = buffer.raw()
        if data.nbytes < INLINE_BYTES:
            return True
        self._add(_arrays.view_of(data), None, False)
        return False

    def pack(self, obj: object) -> Parcel:
        try:
            self.dump(obj)
            return Parcel(b"".join(self.chunks), self.entries, self.views)
        finally:
            self.clear_memo()
            self.chunks.clear()
            self.entries, self.views = [], []


_spare = threading.local()


def pack(obj: object) -> Parcel:
    # Taken while in use, since pickling may run code that makes an object call of its own.
    packer = _spare.__dict__.pop("packer", None) or _Packer()
    parcel = packer.pack(obj)
    if parcel.pickle_bytes < 4096:  # a grown memo table is slow to clear
        _spare.packer = packer
    return parcel


def pack_array(view: View) -> Parcel:
    return Parcel(
        b"", [(view.kind.name, view.dtype, view.shape, view.device != CPU, False)], [view]
    )


class Placement:
    """Where received arrays are rebuilt: in a framework, or their sender's if None."""

    def __init__(self, framework: str | None, device: Device, always: bool = False) -> None:
        self.framework, self._device, self._always = framework, device, always
        if framework is not None:
            _arrays.adapter_named(framework)

    def make(self, entry: Entry) -> View:
        framework, dtype, shape, was_on_device, _ = entry
        name = "numpy" if framework is None else self.framework or framework
        memory = _arrays.info_named(name).memory
        wanted = self._device if was_on_device or self._always or "cpu" not in memory else CPU
        if wanted.kind not in memory:
            if "cpu" not in memory:
                raise ValueError(
                    f"a {name} array arrived, but this communicator is on {self._device}; "
                    "pass arrays='numpy', or init with device='cuda'"
                )
            wanted = CPU
        return _arrays.new_array(_arrays.adapter_named(name), shape, dtype, wanted)


class Arrival:
    """A parcel being received. Its `large` arrays are ready to be filled.

    An array that can't be rebuilt is still received, so that the ranks stay in step; `open` raises.
    """

    __slots__ = ("_entries", "_error", "_pickle", "_views", "large")

    def __init__(
        self, body: memoryview, pickle_bytes: int, entries_bytes: int, placement: Placement
    ) -> None:
        self._pickle = body[:pickle_bytes]
        self._views: list[View] = []
        self.large: list[View] = []
        self._error: Exception | None = None
        start = pickle_bytes + entries_bytes
        self._entries: Sequence[Entry] = (
            pickle.loads(body[pickle_bytes:start]) if entries_bytes else ()
        )
        for entry in self._entries:
            try:
                view = placement.make(entry)
            except (TypeError, ValueError) as error:
                self._error = error
                view = placement.make((None, entry[1], entry[2], False, False))
            self._views.append(view)
            nbytes = math.prod(entry[2]) * ITEMSIZE[entry[1]]
            if nbytes >= INLINE_BYTES:
                self.large.append(view)
            else:
                _arrays.fill_from(view, native.wrap(body[start : start + nbytes]))
                start += nbytes

    def open(self) -> Any:
        if self._error is not None:
            self._error.add_note("The object was received; pass arrays= to rebuild it elsewhere.")
            raise self._error
        for entry, view in zip(self._entries, self._views, strict=True):
            if entry[4]:
                with contextlib.suppress(NotImplementedError):
                    view.kind.adapter.require_grad(view.array)
        arrays = [view.array for view in self._views]
        return pickle.loads(self._pickle, buffers=arrays) if self._pickle else arrays[0]
