"""Each rank has one PULL socket, and a PUSH socket for each peer that it sends to."""

import secrets
from collections import deque
from collections.abc import Sequence

import zmq

from anycomm.plugin import Backend, Bootstrap, Buffer, Device, Transfer


class Batch:
    """The handle of one `post`."""

    def __init__(self, backend: "ZmqBackend", missing: int) -> None:
        self.backend, self.missing = backend, missing

    def done(self) -> bool:
        self.backend.deliver()
        return not self.missing

    def wait(self, seconds: float) -> bool:
        if not self.done():
            self.backend.inbox.poll(max(1, int(seconds * 1000)))
        return self.done()


class ZmqBackend(Backend):
    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        self.context = zmq.Context()
        self.context.ipv6 = ":" in bootstrap.address
        self.context.sndhwm = self.context.rcvhwm = 0  # a full queue would block `post`
        self.inbox = self.context.socket(zmq.PULL)
        self.inbox.bind(f"tcp://{bootstrap.address}:*")
        self.key = secrets.token_bytes(16)  # anyone can reach the port, but only peers know this
        endpoint = self.inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        cards = bootstrap.all_gather(self.key + endpoint.encode())
        self.peers = [(card[:16], card[16:].decode()) for card in cards]
        self.outboxes: dict[int, zmq.Socket[bytes]] = {}
        self.arrived: list[deque[zmq.Frame]] = [deque() for _ in range(size)]
        self.posted: list[deque[tuple[Buffer, Batch]]] = [deque() for _ in range(size)]

    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Batch | None:
        for buffer, peer in sends:
            key, endpoint = self.peers[peer]
            if peer not in self.outboxes:
                self.outboxes[peer] = self.context.socket(zmq.PUSH)
                self.outboxes[peer].connect(endpoint)
            # ZeroMQ copies the data, so a send is complete at once.
            self.outboxes[peer].send_multipart([key + b"%d" % self.rank, memoryview(buffer)])
        batch = Batch(self, len(recvs))
        for buffer, peer in recvs:
            self.posted[peer].append((buffer, batch))
            self.match(peer)
        return batch if batch.missing else None

    def deliver(self) -> None:
        while self.inbox.poll(0):
            header, *body = self.inbox.recv_multipart(copy=False)
            if secrets.compare_digest(header.bytes[:16], self.key):
                peer = int(header.bytes[16:])
                self.arrived[peer].append(body[0])
                self.match(peer)

    def match(self, peer: int) -> None:
        """Pair a peer's messages with the receives for it, both in order."""
        while self.arrived[peer] and self.posted[peer]:
            buffer, batch = self.posted[peer].popleft()
            memoryview(buffer)[:] = self.arrived[peer].popleft().buffer
            batch.missing -= 1

    def close(self) -> None:
        self.context.destroy(linger=10_000)  # ms for what is still queued to leave

    def abort(self) -> bool:
        self.context.destroy(linger=0)
        return True  # only `deliver` writes to a buffer
