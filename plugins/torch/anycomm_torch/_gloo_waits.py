"""Ways out of the two waits that Gloo never ends when a peer dies at the wrong moment."""

import ctypes
import queue
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from anycomm.plugin import Bootstrap

_LOOK_SECONDS = 0.25
_CLASSES = ("N4c10d16ProcessGroupGloo8RecvWork", "N4c10d16ProcessGroupGloo8SendWork")


class Relay:
    """Connects a group on another thread, since Gloo waits for ever for a peer that has died.

    The calling thread makes that thread's gathers, and so raises when a rank is lost.
    """

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self._asked: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None: it has ended
        self._answers: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()

    def all_gather(self, data: bytes) -> list[bytes]:
        self._asked.put(data)
        if (parts := self._answers.get()) is None:
            self._answers.put(None)
            raise ConnectionError("the group's start was given up")
        return parts

    def run(self, connect: Callable[[], Any]) -> Any:
        outcome: list[Any] = []

        def work() -> None:
            try:
                outcome.append(connect())
            except Exception as error:
                outcome.append(error)
            self._asked.put(None)

        thread = threading.Thread(target=work, name="anycomm-gloo-connect", daemon=True)
        thread.start()
        try:
            self._serve(outcome)
        finally:
            self._answers.put(None)
            thread.join(_LOOK_SECONDS)
        return outcome.pop()

    def _serve(self, outcome: list[Any]) -> None:
        """In each round a rank is waiting, has something to gather, or has connected."""
        state = b"w"
        while True:
            if state == b"w":
                try:
                    data = self._asked.get(timeout=_LOOK_SECONDS)
                    state = b"c" if data is None else b"g" + data
                except queue.Empty:
                    pass
            if state == b"c" and isinstance(outcome[0], Exception):
                raise outcome.pop()
            parts = self._bootstrap.all_gather(state)
            states = {part[:1] for part in parts}
            if states == {b"c"}:
                return
            if states == {b"g"}:
                self._answers.put([part[1:] for part in parts])
                state = b"w"
            elif b"w" not in states:
                raise RuntimeError("torch has connected on some ranks, and wants more on others")


@cache
def _aborts() -> dict[int, Any]:
    """The `abort` of each class of work, by the address at which its objects find their methods."""
    found = {}
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        for name in _CLASSES:
            table = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTV{name}E"))
            found[table + 2 * ctypes.sizeof(ctypes.c_void_p)] = library[f"_Z{name}5abortEv"]
    except (OSError, ValueError, AttributeError):
        pass  # a torch that is built otherwise goes without
    return found


def wake(work: Any) -> None:
    """End the wait for a send or a receive, which then gives False.

    Closing the connections misses a message that is under way, and torch has no binding for this.
    """
    # pybind11 keeps a pointer to the C++ object straight after Python's own header.
    pointer = ctypes.c_void_p.from_address(id(work) + object.__basicsize__)
    if pointer.value and (
        abort := _aborts().get(ctypes.c_size_t.from_address(pointer.value).value)
    ):
        abort(pointer)
