"""Everything that a backend or an array framework needs from anycomm."""

from anycomm._core.buffer import Buffer
from anycomm._device import Device
from anycomm._errors import BackendUnavailableError
from anycomm.plugin._arrays import ArrayAdapter, Event
from anycomm.plugin._backend import Backend, Bootstrap, Handle, Transfer
from anycomm.plugin._hooks import (
    API_VERSION,
    Adoption,
    ArrayInfo,
    BackendInfo,
    Broadcast,
    Launch,
    LibraryGroup,
    hookimpl,
)
from anycomm.plugin._registry import register

__all__ = [
    "API_VERSION",
    "Adoption",
    "ArrayAdapter",
    "ArrayInfo",
    "Backend",
    "BackendInfo",
    "BackendUnavailableError",
    "Bootstrap",
    "Broadcast",
    "Buffer",
    "Device",
    "Event",
    "Handle",
    "Launch",
    "LibraryGroup",
    "Transfer",
    "hookimpl",
    "register",
]
