"""One Communicator for NumPy, PyTorch, Paddle, CuPy and JAX arrays, over any backend."""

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

if TYPE_CHECKING:
    from anycomm._core.communicator import Communicator
    from anycomm._core.first_ready import wait_any
    from anycomm._core.work import Work
    from anycomm._preflight import preflight
    from anycomm._runtime.api import adopt, init
    from anycomm._runtime.connect import connect
    from anycomm._runtime.invitation import Invitation, invite
    from anycomm._spawn.parent import spawn

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "CommError",
    "CommTimeoutError",
    "Communicator",
    "Invitation",
    "MismatchError",
    "PeerLostError",
    "RemoteError",
    "Work",
    "adopt",
    "connect",
    "init",
    "invite",
    "preflight",
    "spawn",
    "wait_any",
]

# Loaded on first use, since pytest imports this package in every run, for its plugin.
_HOMES = {
    "Communicator": "_core.communicator",
    "Invitation": "_runtime.invitation",
    "adopt": "_runtime.api",
    "connect": "_runtime.connect",
    "init": "_runtime.api",
    "invite": "_runtime.invitation",
    "spawn": "_spawn.parent",
    "Work": "_core.work",
    "preflight": "_preflight",
    "wait_any": "_core.first_ready",
}


def __getattr__(name: str) -> Any:
    if name in ("harness", "pipeline", "plugin"):
        return import_module(f"anycomm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'anycomm' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"anycomm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
