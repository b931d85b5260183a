"""The hub's process. It imports only the standard library."""

import contextlib
import os
import resource
import socket

from anycomm._control import handshake
from anycomm._control.event_loop import EventLoop
from anycomm._control.hub import Hub
from anycomm._control.server import RankServer


def main(descriptor: int, size: int, link_timeout: float) -> None:
    """Run until rank 0 has closed the socket that it gave, and every rank has gone."""
    with contextlib.suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    starter, loop = socket.socket(fileno=descriptor), EventLoop()
    credentials = handshake.Credentials(handshake.HUB_TAG, size, starter.recv(1 << 16)[1:])
    hub = Hub(size, lambda ranks, message: server.send(ranks, message), loop.later)
    server: RankServer = RankServer(loop, credentials, hub, link_timeout)

    def take_listener() -> None:
        data, descriptors, _, _ = socket.recv_fds(starter, 1, 1)
        for descriptor in descriptors:
            server.listen(socket.socket(fileno=descriptor))
        if not data:
            loop.unwatch(starter)
            starter.close()
            if 0 not in server.taken:
                hub.lost([0], "ended during init")

    loop.watch(starter, take_listener)
    while starter.fileno() >= 0 or server.connected:
        loop.turn(3600)
    os._exit(0)
