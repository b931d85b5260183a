"""Measures the link between the two ranks of a communicator, one direction after the other."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

import numpy as np

import anycomm
from anycomm import _arrays, _introspect
from anycomm.harness.doctor_links.survey import Reading

_WORD = 8
_FIRST_BYTES, _USUAL_BYTES, _MOST_BYTES = 64 << 10, 4 << 20, 64 << 20
# A message grows to the usual size unless it takes this long, and past it if it is this quick.
_LONG_SECONDS, _BRIEF_SECONDS = 0.1, 0.001
_FEWEST_SAMPLES = 4


def measure(comm: anycomm.Communicator, seconds: float) -> tuple[Reading, float]:
    """Collective. `seconds` is the time to spend on each direction.

    It also gives the share of the time for which a thread of this rank was waiting for a core.
    """
    link, began, waited = _Link(comm), time.perf_counter(), _waits_for_a_core()
    figures = []
    for sender in range(2):
        mine = link.send(seconds) if comm.rank == sender else link.receive()
        figures.append(_arrays.to_numpy(comm.broadcast(link.array(mine), root=sender)).tolist())
    (there, one_trip), (back, other_trip) = figures
    waits = [total - waited.get(thread, 0) for thread, total in _waits_for_a_core().items()]
    starved = max(waits, default=0) / (time.perf_counter() - began)
    return Reading(there, back, min(one_trip, other_trip)), starved


def _waits_for_a_core() -> dict[Path, float]:
    """The seconds so far, by thread. Not every kernel counts them."""
    waits = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            waits[file] = int(file.read_text().split()[1]) / 1e9
    return waits


class _Link:
    """The sender times each message until its acknowledgement, so the clocks needn't agree."""

    def __init__(self, comm: anycomm.Communicator) -> None:
        self._comm, self._peer = comm, 1 - comm.rank
        self._word = self.array([0])

    def array(self, values: Any) -> Any:
        framework = _introspect.device_arrays(self._comm)
        return _arrays.from_numpy(np.asarray(values, float), framework, self._comm.device)

    def send(self, seconds: float) -> list[float]:
        """The best nanoseconds a byte, and the best round trip in microseconds."""
        round_trip = self._best(_WORD, seconds / 3)
        nbytes = _FIRST_BYTES
        while True:
            enough = _LONG_SECONDS if nbytes < _USUAL_BYTES else _BRIEF_SECONDS
            enough = enough if nbytes < _MOST_BYTES else 0
            if (best := self._best(nbytes, seconds, enough)) >= enough:
                break
            nbytes *= 4
        self._comm.send(self.array([0]), self._peer)
        return [best * 1e9 / nbytes, round_trip * 1e6]

    def _best(self, nbytes: int, seconds: float, enough: float = 0) -> float:
        """The shortest time of a message of this size. It stops at one that is under `enough`."""
        comm, peer = self._comm, self._peer
        header, message = self.array([nbytes]), self.array(_pattern(nbytes))
        best, samples, start = math.inf, 0, time.perf_counter()
        while best >= enough:
            comm.send(header, peer)
            self._await_word()
            began = time.perf_counter()
            comm.send(message, peer)
            self._await_word()
            ended = time.perf_counter()
            best, samples = min(best, ended - began), samples + 1
            if ended - start > seconds * (1 if samples >= _FEWEST_SAMPLES else 5):
                break
        return best

    def _await_word(self) -> None:
        self._comm.recv(self._word, self._peer)
        _introspect.synchronize(self._comm)

    def receive(self) -> list[float]:
        """Gives room for the sender's figures."""
        comm, peer = self._comm, self._peer
        held, message = 0, None
        while True:
            self._await_word()
            if not (nbytes := int(_arrays.to_numpy(self._word)[0])):
                break
            if nbytes != held:
                held, message = nbytes, self.array(np.zeros(nbytes // _WORD))
            comm.send(self._word, peer)
            comm.recv(message, peer)
            comm.send(self._word, peer)
        if not np.array_equal(_arrays.to_numpy(message), _pattern(held)):
            raise anycomm.CommError("a message arrived with other contents than were sent")
        return [0.0, 0.0]


def _pattern(nbytes: int) -> Any:
    return np.arange(nbytes // _WORD, dtype=float)
