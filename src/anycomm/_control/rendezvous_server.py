"""Rank 0's side of the rendezvous: all ranks wait here before they are sent on to the hub.

Holding them tells rank 0 whether the job spans hosts, and lets every rank name those that never
came. After the handshake a rank gets a Redirect or a Failed. It may first send an Expired.
"""

import os
import socket

from anycomm._control import meeting, network, protocol
from anycomm._control.event_loop import EventLoop
from anycomm._control.faults import name_ranks, with_hosts
from anycomm._control.handshake import Credentials
from anycomm._control.server import RankServer
from anycomm._errors import CommError, CommTimeoutError, PeerLostError


class RendezvousServer:
    """It runs on the thread that called `init`, inside `serve`."""

    def __init__(self, name: str, credentials: Credentials, hint: str = "") -> None:
        self.credentials = credentials
        self.hint = hint
        """What may explain why a rank is absent."""
        self.hosts = {0: meeting.this_host()}
        """Those that are known. A rank's is once it has come, if not before."""
        self._failure: CommError | None = None
        self._loop = EventLoop()
        self._server = RankServer(self._loop, credentials, self, host=self.hosts[0])
        self._server.taken.add(0)
        try:
            self.listen(network.listen_locally(name))
        except OSError as error:
            self._loop.close()
            raise CommError(
                f"rank 0 can't open its meeting point ({os.strerror(error.errno or 0)}): another "
                "process on this host is rank 0 of a job with the same identity; give each job "
                "its own MASTER_PORT, and each process its own RANK",
                [0],
            ) from None
        if credentials.size > 64:
            allow_descriptors(2 * credentials.size + 1024)

    def listen(self, listener: socket.socket) -> None:
        self._server.listen(listener)

    def serve(self, seconds: float) -> bool:
        """Handle what arrives within that time. True once every rank is here."""
        self._loop.turn(seconds)
        if error := self._server.accept_error:
            raise CommError(f"rank 0 can't accept more ranks ({error}); raise `ulimit -n`", [0])
        if self._failure is not None:
            raise self._failure
        return self._server.complete

    def absence(self, when: str) -> CommError:
        """The error that names the ranks which have not come."""
        size, refusal = self.credentials.size, self._server.last_refusal
        missing = [rank for rank in range(size) if rank not in self._server.taken]
        refusal = refusal and f"a process was turned away as {refusal}"
        advice = "check that every rank was started and calls init"
        causes = "; ".join(filter(None, [self.hint, refusal, advice]))
        text = f"{name_ranks(missing)} of {size} did not reach init {when}; {causes}"
        return CommTimeoutError(text, missing)

    def remote_ranks(self) -> set[int]:
        """Those on other hosts."""
        return {rank for rank, host in self.hosts.items() if host != self.hosts[0]}

    def addresses_used(self) -> dict[int, str]:
        """For each rank that came over a network, this host's address at which it arrived."""
        used = {rank: peer.own_address for rank, peer in self._server.connected.items()}
        return {rank: at for rank, at in used.items() if at and not network.is_loopback(at)}

    def redirect(self, ranks: set[int], message: protocol.Redirect) -> None:
        self._server.send(ranks, message)

    def __enter__(self) -> "RendezvousServer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The waiting ranks raise `error` too if it is a CommError, and else lose rank 0."""
        self._server.stop_listening()
        if isinstance(error, CommError):
            with_hosts(error, error.ranks, self.hosts)
            self._server.send(self._server.connected, meeting.to_message(error))
        self._server.close()
        self._loop.close()

    # What the RankServer reports

    def joined(self, rank: int) -> None:
        self.hosts[rank] = self._server.connected[rank].host

    def receive(self, rank: int, message: protocol.Message) -> None:
        protocol.parse(message, protocol.Expired)
        if not self._server.complete:
            self._failure = self._failure or self.absence(f"before the timeout of rank {rank}")

    def left(self, rank: int, reason: str | None) -> None:
        text = f"rank {rank} ended or was interrupted while it waited in init"
        self._failure = self._failure or PeerLostError(text, [rank])


def allow_descriptors(count: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
