"""How rank 0 of an `init` or `adopt` finds its job's hub on this host, or starts it.

The ranks of a job share a random hub id, from which the hub's abstract socket takes its name. Only
one process can bind a name, so ranks that need a hub at the same moment start only one.
"""

import array
import contextlib
import errno
import os
import socket
import subprocess
import sys
import threading
import time

from anycomm._control import membership, network, protocol, sockets
from anycomm._control.client import Client
from anycomm._control.faults import HUB
from anycomm._control.membership import Owner
from anycomm._errors import CommError

GRANT_SECONDS = 2.0
"""A running hub that takes longer to grant a lease is left alone, and another is started."""

# Loads the hub's modules without the package's __init__, which would import NumPy.
_BOOT = """\
import sys
package = sys.modules["anycomm"] = type(sys)("anycomm")
package.__path__ = [sys.argv[1]]
from anycomm._control.hub import hub_server
hub_server(int(sys.argv[2]), int(sys.argv[3]))
"""

_REAPER = "anycomm-hub-reaper"

held: list["HubLease"] = []
"""The open leases. Any thread may add or remove one, so iterate over a copy."""


class HubLease:
    """Keeps a hub running until the ranks of one new session have joined it. For one thread."""

    def __init__(self, hub_id: str | None, size: int, timeout: float) -> None:
        """`hub_id` is that of the job that this process is in, if it is in one."""
        self._size, self._timeout = size, timeout
        self.process: subprocess.Popen[bytes] | None = None
        """The hub, if it was started for this lease."""
        sock = self._find_or_start(hub_id) if hub_id else None
        self.hub_id = hub_id if hub_id and sock else os.urandom(16).hex()
        self._sock = sock or self._start(self.hub_id)
        held.append(self)

    def open_session(self, listener: socket.socket, secret: bytes) -> None:
        """Have the hub admit the ranks on this listener. It does not wait for the hub."""
        request = protocol.OpenSession(
            t="session",
            size=self._size,
            secret=secret.hex(),
            link_timeout=sockets.link_timeout(self._timeout),
        )
        self._open(request, [listener])

    def open_entrance(self, listeners: list[socket.socket], secret: bytes, owner: Owner) -> None:
        """Have the hub admit processes on these listeners, for as long as it has any."""
        request = membership.OpenEntrance(
            t="entrance", size=self._size, secret=secret.hex(), owner=owner
        )
        self._open(request, listeners)

    def conversation(self) -> Client:
        """The connection, for what follows the opening of an entrance."""
        return Client(self._sock, limit=protocol.HUB_LIMIT)

    def _open(self, request: protocol.Outgoing, listeners: list[socket.socket]) -> None:
        data = protocol.encode(request)
        descriptors = array.array("i", [listener.fileno() for listener in listeners])
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
        try:
            self._sock.sendmsg([data[:1]], [rights], socket.MSG_NOSIGNAL)
            self._sock.sendall(data[1:], socket.MSG_NOSIGNAL)
        except OSError as error:
            raise CommError(f"{HUB}, ended during init ({error})") from None

    def close(self) -> None:
        """From now on the session ends with its last rank. If rank 0 has not joined, it is lost."""
        with contextlib.suppress(ValueError):
            held.remove(self)
        self._sock.close()

    def _find_or_start(self, hub_id: str) -> socket.socket | None:
        """None if the name is held by something that can't serve this session."""
        for _ in range(5):
            try:
                return self._find(hub_id)
            except ConnectionError:
                pass  # there is none on this host, or it has just ended
            except (OSError, protocol.WireError):
                return None
            try:
                return self._start(hub_id)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            time.sleep(0.005)  # another rank has bound the name, and is about to listen
        return None

    def _find(self, hub_id: str) -> socket.socket | None:
        """None if the hub has too few descriptors left for this session."""
        sock, granted = sockets.connect_locally(socket_name(hub_id)), False
        try:
            reply = Client(sock).expect(min(GRANT_SECONDS, self._timeout / 2))
            granted = protocol.parse(reply, protocol.Granted)["room"] >= self._size
        finally:
            if not granted:
                sock.close()
        return sock if granted else None

    def _start(self, hub_id: str) -> socket.socket:
        """It does not wait: the hub's interpreter starts while the ranks gather."""
        package = os.path.dirname(os.path.dirname(__file__))
        with network.listen_locally(socket_name(hub_id)) as listener:
            ours, theirs = socket.socketpair()
            descriptors = [listener.fileno(), theirs.fileno()]
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _BOOT, package, *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C is for the ranks; it ends when they have
                )
                # Other ranks' sessions may keep the hub running after this process has closed all
                # of its own, so no `close` can be the one to reap it.
                threading.Thread(target=self.process.wait, name=_REAPER, daemon=True).start()
            except BaseException:
                ours.close()
                raise
            finally:
                theirs.close()
        return ours


def _forget() -> None:
    """A forked child would keep its parent's hubs running."""
    for lease in list(held):
        lease.close()


os.register_at_fork(after_in_child=_forget)


def socket_name(hub_id: str) -> str:
    """It includes the host, since containers may share a network and yet end separately."""
    return f"anycomm-hub-{hub_id}-{network.digest(network.host_key())}"


def wait_for_own_hubs(seconds: float) -> None:
    """Wait at most that long until the hubs that this process started have ended."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name == _REAPER and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
