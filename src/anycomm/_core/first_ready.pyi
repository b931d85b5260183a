from collections.abc import Iterable
from typing import Any

from anycomm._core.work import Work

def wait_any(works: Iterable[Work[Any]], *, timeout: float | None = None) -> int: ...
