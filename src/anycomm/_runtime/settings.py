"""The arguments that `init`, `adopt`, `connect` and `spawn` share."""

import os
import re
from typing import NamedTuple

from anycomm._core.arguments import check_timeout
from anycomm._runtime import across_hosts


class Settings(NamedTuple):
    backend: str | None
    timeout: float
    device: str | None
    check: bool | None
    two_levels: bool = True

    @property
    def device_kind(self) -> str | None:
        return self.device and self.device.partition(":")[0]

    def checked(self) -> "Settings":
        backend, timeout, device, check, _ = self
        if backend is not None and not isinstance(backend, str):
            raise TypeError(f"backend is a name, such as 'shm'; got {backend!r}")
        check_timeout(timeout)
        if check is not None and not isinstance(check, bool):
            raise TypeError(f"check is True, False or None; got {check!r}")
        if device is not None:
            device = "cpu" if str(device) == "cpu:0" else str(device)
            if not re.fullmatch(r"(?!cpu:)[a-z][a-z0-9_]*(:\d+)?", device):
                raise ValueError(f"device is 'cpu', 'cuda' or 'kind:N'; got {self.device!r}")
        backend = backend or os.environ.get("ANYCOMM_BACKEND") or None
        timeout = 600.0 if timeout is None else float(timeout)
        return Settings(backend, timeout, device, check, across_hosts.wants_two_levels())
