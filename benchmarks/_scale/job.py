"""A job with a real rank 0, rendezvous and hub, whose other ranks are sockets of this process.

They claim to be on many hosts, but all traffic stays on this one. They act in bursts, as ranks that
start together do. Each reads every byte that it is sent, but what all are sent is decoded once:
real ranks would do that side by side, and rank 0 does it for itself within the time measured.
"""

import base64
import contextlib
import json
import os
import random
import resource
import socket
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path

from _scale import leader
from anycomm._control import handshake, meeting, network, protocol, sockets
from anycomm._control.faults import alike
from anycomm._launch.detect import detect

OWN_HOST_KEY = network.host_key()
RANKS_PER_HOST = 8
HOST_GATHERS = 5
"""Those by which `shm` starts among a host's ranks. Rank 0 is alone, so it shows none."""
PATIENCE = 120  # seconds


def host_name(rank):
    """Rank 0 has this machine to itself."""
    return f"node{rank // RANKS_PER_HOST:04}.cluster.example" if rank else socket.gethostname()


class Rank:
    def __init__(self, number):
        self.number, self.sock = number, None
        host, own = random.Random(number // RANKS_PER_HOST), random.Random(-number)
        boot, namespaces = uuid.UUID(bytes=host.randbytes(16)), "net:[4026531840]/pid:[4026531836]"
        self.host_key = f"{host_name(number)}/1000/{boot}/{namespaces}"
        self._ip, self._random = f"10.{host.randrange(256)}.{host.randrange(256)}.1", own

    def imitate(self, value):
        """What it gathers where rank 0 gathers `value`."""
        if value == base64.b64encode(leader.ADDRESS).decode():
            port = self._random.randrange(32768, 61000)
            address = f"tcp://{self._ip}:{port} {host_name(self.number)} rank {self.number}"
            return base64.b64encode(address.encode()).decode()
        return value.replace(OWN_HOST_KEY, self.host_key)

    def attach(self, sock):
        if self.sock:
            sockets.reset(self.sock)
        self.sock = sock
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", PATIENCE, 0))
        sockets.configure(sock, None)

    def send(self, message):
        self.sock.sendall(protocol.encode(message))


class SimulatedJob(contextlib.ExitStack):
    def __init__(self, size):
        super().__init__()
        self.size, self._name = size, uuid.uuid4().hex
        self.ranks = [Rank(number) for number in range(1, size)]
        self.received = 0
        """The bytes that the simulated ranks have been sent."""
        self._latest = b"", None
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if most < size + 256:
            raise SystemExit(f"{size} ranks need `ulimit -n {size + 256}`; the limit is {most}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def __enter__(self):
        job = {"RANK": 0, "WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.size}
        job |= {"LOCAL_RANK": 0, "ANYCOMM_JOB": self._name, "ANYCOMM_TOKEN": self._name}
        self._environment = {name: str(value) for name, value in job.items()}
        self._leader = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", "from _scale import leader; leader.main()"],
                cwd=Path(__file__).parents[1],
                env={**os.environ, **self._environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        self.callback(self._end)
        assert self.from_leader() == {"ready": True}
        return self

    def _end(self):
        self._leader.kill()
        for rank in self.ranks:
            if rank.sock:
                sockets.reset(rank.sock)

    def from_leader(self):
        return json.loads(self._leader.stdout.readline())

    def receive(self, rank):
        head = rank.sock.recv(4, socket.MSG_WAITALL)
        frame = head + rank.sock.recv(int.from_bytes(head) & ~(1 << 31), socket.MSG_WAITALL)
        self.received += len(frame)
        if frame != self._latest[0]:
            self._latest = frame, next(protocol.Decoder(protocol.HUB_LIMIT).feed(frame))
        return self._latest[1]

    def expect(self, kind):
        """The message that all the simulated ranks get next."""
        for rank in self.ranks:
            message = self.receive(rank)
            assert message["t"] == kind, f"rank {rank.number} got {str(message)[:500]}"
        return message

    def _shake_hands(self):
        hellos = []
        for rank in self.ranks:
            challenge = self.receive(rank)
            credentials = handshake.Credentials(challenge["tag"], self.size, self._name.encode())
            host = f"{host_name(rank.number)}/{network.digest(rank.host_key)}"
            hellos.append(handshake.hello(credentials, challenge, rank.number, host))
            rank.send(hellos[-1])
        for rank, hello in zip(self.ranks, hellos, strict=True):
            handshake.check_welcome(credentials, hello, self.receive(rank))

    def _find_rendezvous(self):
        name, deadline = meeting.socket_name(detect(self._environment).job), time.time() + PATIENCE
        while True:
            try:
                return sockets.connect_locally(name)
            except ConnectionRefusedError:
                assert time.time() < deadline, "rank 0 opened no rendezvous"
                time.sleep(0.001)

    def start(self):
        """Everything that `init` does, on all ranks."""
        print(file=self._leader.stdin, flush=True)
        self.ranks[0].attach(self._find_rendezvous())
        name = self.ranks[0].sock.getpeername()[1:].decode()
        for rank in self.ranks[1:]:
            rank.attach(sockets.connect_locally(name))
        self._shake_hands()
        redirect = self.expect("redirect")
        for rank in self.ranks:
            sock = socket.socket()
            rank.attach(sock)
            sock.connect((redirect["host"], redirect["place"]))
        self._shake_hands()
        while gather := self.from_leader().get("gather"):
            for rank in self.ranks:
                rank.send({**gather, "value": rank.imitate(gather["value"])})
            self.expect("gathered")
        hosts = alike({rank.number: rank.host_key for rank in self.ranks})
        for _ in range(HOST_GATHERS):
            for rank in self.ranks:
                value, among = str(100_000 + rank.number), hosts[rank.host_key]
                rank.send({"t": "gather", "group": 0, "value": value, "among": among})
            self.expect("gathered")
