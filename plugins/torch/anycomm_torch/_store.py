"""The store through which a process group connects. It opens no port and writes no file."""

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch.distributed as dist


class Gatherer(Protocol):
    def all_gather(self, data: bytes) -> list[bytes]: ...


class BootstrapStore(dist.Store):  # type: ignore[misc]
    """Carries a group's addresses over the bootstrap's all-gather.

    Gloo and NCCL connect in rounds, in each of which a rank either sets one key or first asks for
    one that another rank sets. Each of those is that rank's part in one all-gather.
    """

    def __init__(self, bootstrap: Gatherer, size: int = 0) -> None:
        super().__init__()
        # Gloo ends each rank's address with a number for every rank. Gathering those would pass
        # the hub's limits at 3,500 ranks, so a mark stands for them.
        self._numbers = struct.pack(f"{size}q", *range(size))
        self._bootstrap: Gatherer | None = bootstrap
        self._values: dict[str, bytes] = {}
        self._error: BaseException | None = None

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Later keys stay local: NCCL's watchdog sets one after an error, on one rank alone."""
        try:
            yield
        except RuntimeError:
            if self._error is not None:  # torch reported the bootstrap's error as its own
                raise self._error from None
            raise
        finally:
            self._bootstrap = None

    def _round(self, mine: dict[str, str]) -> None:
        parts = [json.dumps(mine).encode()]
        if self._bootstrap is not None:
            try:
                parts = self._bootstrap.all_gather(parts[0])
            except BaseException as error:
                self._error = error
                raise
        for part in parts:
            for key, value in json.loads(part).items():
                digits, mark, _ = value.partition("+")
                self._values[key] = bytes.fromhex(digits) + self._numbers * len(mark)

    def set(self, key: str, value: bytes) -> None:
        short = value.removesuffix(self._numbers)
        self._round({key: short.hex() + "+" * (short != value)})

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        if not self.check(keys):
            self._round({})
        if not self.check(keys):
            raise RuntimeError(f"torch asked for {list(keys)}, which no rank has set")

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)
