"""What a backend is given to start up with."""

import binascii
import mmap
import os
import select
import socket
import struct
from functools import cached_property

from anycomm._control import interfaces
from anycomm._runtime import memfd
from anycomm._runtime.group import Group

MOST_BYTES = 64 << 10


class _Readable:
    def __init__(self, sock: socket.socket) -> None:
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def done(self) -> bool:
        return self.wait(0)

    def wait(self, seconds: float) -> bool:
        return bool(self._poll.poll(seconds * 1000))


class GroupBootstrap:
    """With `ranks`, it serves only those of the group, which are on one host."""

    def __init__(self, group: Group, ranks: list[int] | None = None) -> None:
        self._group, self._ranks = group, ranks
        self.one_host = ranks is not None or group.on_one_host()

    def _gather(self, value: str) -> list[str]:
        return self._group.gather(value, self._ranks)

    @cached_property
    def address(self) -> str:
        control = self._group.job.control
        return (
            "127.0.0.1"
            if self.one_host or not control
            else interfaces.outward_address(control.sock)
        )

    @cached_property
    def interface(self) -> str:
        return interfaces.interface_of(self.address)

    def all_gather(self, data: bytes) -> list[bytes]:
        if len(data) > MOST_BYTES:
            raise ValueError(f"a bootstrap gathers at most {MOST_BYTES} bytes a rank")
        texts = self._gather(binascii.b2a_base64(data, newline=False).decode())
        return [binascii.a2b_base64(text) for text in texts]

    def shared_memory(self, nbytes: int) -> mmap.mmap:
        """A memfd, handed over a socket: it has no name to leave behind, and /dev/shm's size
        doesn't bound it."""
        if not self.one_host:
            raise ValueError("these ranks are on several hosts, and can't share memory")
        first = self._group.rank == (self._ranks[0] if self._ranks else 0)
        with socket.socket(socket.AF_UNIX) as sock:
            descriptor = self._serve(sock, nbytes) if first else self._fetch(sock)
        try:
            return mmap.mmap(descriptor, nbytes)
        finally:
            os.close(descriptor)

    def _await(self, sock: socket.socket) -> None:
        self._group.procedure.wait_for(_Readable(sock))

    def _serve(self, listener: socket.socket, nbytes: int) -> int:
        descriptor = memfd.create(b"anycomm")
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
            name = f"anycomm-{os.urandom(12).hex()}"
            listener.bind(f"\0{name}")
            listener.listen(self._group.size)
            waiting = list(map(int, self._gather(f"{os.getpid()} {name}")[1:]))
            while waiting:
                self._await(listener)
                with listener.accept()[0] as peer:
                    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    if (pid := struct.unpack("3i", credentials)[0]) in waiting:
                        socket.send_fds(peer, [b"m"], [descriptor])
                        waiting.remove(pid)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _fetch(self, sock: socket.socket) -> int:
        sock.connect("\0" + self._gather(str(os.getpid()))[0].split()[1])
        self._await(sock)
        return socket.recv_fds(sock, 1, 1, socket.MSG_CMSG_CLOEXEC)[1][0]
