"""Chooses the driver of each of a communicator's backends."""

from anycomm import _arrays
from anycomm._algorithms import routing
from anycomm._arrays.adapter_marker import AdapterMarker
from anycomm._control.alarm import Alarm
from anycomm._core.compiled_driver import CompiledDriver
from anycomm._core.drivers import Driver, StreamDriver, WorkerDriver
from anycomm._core.streams import Streams
from anycomm._runtime.group import Group
from anycomm._runtime.workers import Workers
from anycomm.plugin import Backend


def driver_for(group: Group, backend: Backend) -> Driver:
    if CompiledDriver.can_drive(backend):
        return CompiledDriver(backend, checks=group.check_setting is not False)
    if backend.stream_ordered:
        return StreamDriver(backend, routing, _streams(group, backend))
    return (
        WorkerDriver(backend, routing, Workers()) if backend.blocking else Driver(backend, routing)
    )


def _streams(group: Group, backend: Backend) -> Streams | None:
    if group.framework is None:
        return None
    adapter, supervisor = (
        _arrays.adapter_named(group.framework),
        getattr(backend, "_supervisor", None),
    )
    if supervisor is None:
        return Streams(AdapterMarker(adapter, group.device), adapter, group.device, False)
    if (control := group.job.control) and group.size > 1:
        control.leaves_unread = True
        group.alarm = group.alarm or Alarm(control.sock.fileno(), group.members, group.job.size)
        supervisor.arm(group.alarm)
    return Streams(supervisor, adapter, group.device, True)
