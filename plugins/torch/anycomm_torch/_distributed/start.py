"""Starts a group's communicator through the store that torch hands to a backend."""

import os
import time
from datetime import timedelta
from functools import partial
from typing import Any

import anycomm
from anycomm.plugin import Adoption
from anycomm_torch._deadline import Deadline
from anycomm_torch._distributed.calls import Calls
from anycomm_torch._distributed.errors import as_runtime_error

_LEAST_SECONDS = 30.0
"""For connecting, once all ranks have come: a group's timeout may be shorter than that takes."""


def connect(store: Any, rank: int, size: int, timeout: timedelta) -> Calls:
    try:
        return Calls(_communicator(store, rank, size, timeout.total_seconds()), timeout)
    except anycomm.CommError as error:
        as_runtime_error(error)
        raise


def _communicator(store: Any, rank: int, size: int, seconds: float) -> anycomm.Communicator:
    # Wait on the store first, since only it can tell which ranks are missing.
    _all_gather(store, rank, size, seconds, b"here")
    seconds = max(seconds, _LEAST_SECONDS)
    all_gather = partial(_all_gather, store, rank, size, seconds)
    try:
        return anycomm.adopt(Adoption(rank, size, "shm", None, all_gather), timeout=seconds)
    except anycomm.BackendUnavailableError:  # raised on every rank if they span hosts
        return anycomm.adopt(Adoption(rank, size, "torch-gloo", None, all_gather), timeout=seconds)


def fresh_prefix(store: Any, rank: int) -> str:
    """One that no key has yet, and that is the same on ranks that have asked equally often.

    torchrun's store outlives both a destroyed group and a failed attempt, and names are reused.
    """
    attempt = f"anycomm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return f"{attempt}/{store.add(f'{attempt}/count/{rank}', 1)}"


def _all_gather(store: Any, rank: int, size: int, seconds: float, data: bytes) -> list[bytes]:
    prefix = fresh_prefix(store, rank)
    keys = [f"{prefix}/{peer}" for peer in range(size)]
    store.set(keys[rank], data)
    # The store's own wait ignores Ctrl-C, and can't say who is missing.
    deadline, pause = Deadline(seconds), 0.0002
    while not store.check(keys):
        if deadline.passed():
            missing = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if missing:
                raise anycomm.CommTimeoutError(
                    f"ranks {missing} of a torch group of {size} did not join it in {seconds:g} s; "
                    "every member must call init_process_group or new_group",
                    missing,
                )
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return [bytes(value) for value in store.multi_get(keys)]
