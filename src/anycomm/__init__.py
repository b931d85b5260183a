"""One Communicator for NumPy, PyTorch, Paddle and CuPy arrays, over any backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anycomm._errors import (
    BackendUnavailableError,
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    RemoteError,
)
from anycomm._lib.communicator import Communicator, adopt, init
from anycomm._lib.work import Work

if TYPE_CHECKING:
    from anycomm._preflight import preflight

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "CommError",
    "CommTimeoutError",
    "Communicator",
    "MismatchError",
    "PeerLostError",
    "RemoteError",
    "Work",
    "adopt",
    "init",
    "preflight",
]


def __getattr__(name: str) -> Any:
    if name == "preflight":
        return import_module("anycomm._preflight").preflight
    if name in ("harness", "pipeline"):
        return import_module(f"anycomm.{name}")
    raise AttributeError(f"module 'anycomm' has no attribute {name!r}")
