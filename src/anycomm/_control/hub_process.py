"""Starts the hub's process."""

import os
import socket
import subprocess
import sys

from anycomm._control import sockets

# Loads the hub's modules without the package's __init__, which would import NumPy.
_BOOT = """\
import sys
package = sys.modules["anycomm"] = type(sys)("anycomm")
package.__path__ = [sys.argv[1]]
from anycomm._control.hub_server import main
main(int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
"""


class HubProcess:
    def __init__(self, secret: bytes, size: int, timeout: float) -> None:
        self._lifeline, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        package = os.path.dirname(os.path.dirname(__file__))
        arguments = [package, theirs.fileno(), size, sockets.link_timeout(timeout)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the ranks; it ends when they have
            )
        self._lifeline.send(b"s" + secret)

    def add_listener(self, listener: socket.socket) -> None:
        socket.send_fds(self._lifeline, [b"l"], [listener.fileno()])

    def let_go(self) -> None:
        """From now on it ends when its last rank has gone."""
        self._lifeline.close()
