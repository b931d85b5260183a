"""An anycomm backend on ZeroMQ. anycomm imports this module at start-up, so it stays light."""

from importlib.util import find_spec

from anycomm.plugin import Backend, BackendInfo, hookimpl


def _factory() -> type[Backend]:
    from anycomm_zmq.backend import ZmqBackend

    return ZmqBackend


def _unavailable() -> str | None:
    return None if find_spec("zmq") else "pyzmq is not installed; pip install pyzmq"


@hookimpl
def anycomm_backends() -> list[BackendInfo]:
    return [BackendInfo("zmq", 1, _factory, unavailable=_unavailable, distributions=("pyzmq",))]
