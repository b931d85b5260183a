"""The collectives that only move data, as rounds of MPI_Isend and MPI_Irecv.

Open MPI documents those two and its blocking collectives as CUDA-aware on every transport, but
Iallgather, Ialltoall and Ibcast only with UCX, and Igather and Iscatter not at all. MPICH has no
list, and is held to the same. MPI also copies a rank's own row, since it may be on the device.
"""

from collections.abc import Callable, Iterator
from typing import Any

from anycomm.plugin import Backend, Buffer, Handle, Transfer

_PEERS_AT_ONCE = 16

Rounds = Iterator[tuple[list[Transfer], list[Transfer]]]


def _rows(data: Buffer | None, size: int) -> dict[int, Buffer]:
    if data is None:
        return {}
    step = data.nbytes // size
    return {peer: data[peer * step : (peer + 1) * step] for peer in range(size)}


def _direct(rank: int, size: int, sends: dict[int, Buffer], recvs: dict[int, Buffer]) -> Rounds:
    for first in range(0, size, _PEERS_AT_ONCE):
        shifts = range(first, min(first + _PEERS_AT_ONCE, size))
        yield (
            [(sends[dst], dst) for shift in shifts if (dst := (rank + shift) % size) in sends],
            [(recvs[src], src) for shift in shifts if (src := (rank - shift) % size) in recvs],
        )


def _all_gather(rank: int, size: int, x: Buffer, out: Buffer) -> Rounds:
    sends, recvs = dict.fromkeys(range(size), x), _rows(out, size)
    if recvs[rank].address == x.address:
        del sends[rank], recvs[rank]
    return _direct(rank, size, sends, recvs)


def _all_to_all(rank: int, size: int, x: Buffer, out: Buffer) -> Rounds:
    return _direct(rank, size, _rows(x, size), _rows(out, size))


def _gather(rank: int, size: int, x: Buffer, out: Buffer | None, root: int) -> Rounds:
    return _direct(rank, size, {root: x}, _rows(out, size))


def _scatter(rank: int, size: int, x: Buffer | None, out: Buffer, root: int) -> Rounds:
    return _direct(rank, size, _rows(x, size), {root: out})


def _broadcast(rank: int, size: int, x: Buffer, root: int) -> Rounds:
    """A binomial tree: in each round, those that have the data double."""
    place, have = (rank - root) % size, 1
    while have < size:
        if place < have and place + have < size:
            yield [(x, (rank + have) % size)], []
        elif have <= place < 2 * have:
            yield [], [(x, (rank - have) % size)]
        have *= 2


ALGORITHMS: dict[str, Callable[..., Rounds]] = {
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "gather": _gather,
    "scatter": _scatter,
    "broadcast": _broadcast,
}


class _InRounds:
    """A handle that posts each round when the one before it is complete."""

    def __init__(self, backend: Backend, rounds: Rounds) -> None:
        self._backend, self._rounds = backend, rounds
        self._posted: Handle | None = None

    def done(self) -> bool:
        while self._posted is None or self._posted.done():
            following = next(self._rounds, None)
            if following is None:
                return True
            self._posted = self._backend.post(*following, 0)
        return False


def unless_blocking(backend: Backend, op: str) -> Callable[..., Handle | None]:
    """The backend's method for `op`, which uses MPI's own collective only where that may block."""
    native: Callable[..., Handle | None] = getattr(backend, op)

    def call(*arguments: Any) -> Handle | None:
        *operands, _, block = arguments
        if block:
            return native(*arguments)
        handle = _InRounds(backend, ALGORITHMS[op](backend.rank, backend.size, *operands))
        return None if handle.done() else handle

    return call
