"""How a rank and a server, the rendezvous or the hub, each prove that they have the secret.

    server:  Challenge     a nonce
    rank:    Hello         its proof for that nonce, and a nonce of its own
    server:  Welcome       its proof for the rank's nonce; or Refused, with the reason

This module does no I/O: `client` and `server` carry the messages.
"""

import hmac
import os
from collections.abc import Container
from typing import NamedTuple

from anycomm._control import protocol
from anycomm._control.protocol import Challenge, Hello, Message, Welcome

HUB_TAG = "hub"
ENTRANCE_TAG = "entrance"


class Credentials(NamedTuple):
    """What a server and its ranks agree on beforehand."""

    tag: str
    """Tells this server from another on the same port. A proof holds for one tag only."""
    size: int
    secret: bytes
    """Empty at a rendezvous whose ranks share none yet."""

    def __repr__(self) -> str:
        return f"Credentials({self.tag!r}, {self.size}, <secret>)"


class RefusedError(Exception):
    """The server won't admit the rank. The text completes "it was turned away as ..."."""


def entrance_credentials(secret: bytes) -> Credentials:
    """An entrance hears of a process's rank only after the handshake, in which each is 0 of 1."""
    return Credentials(ENTRANCE_TAG, 1, secret)


def challenge(credentials: Credentials) -> Challenge:
    return Challenge(t="challenge", version=protocol.VERSION, tag=credentials.tag, nonce=_nonce())


def check_challenge(credentials: Credentials, message: Message) -> Challenge:
    received = protocol.parse(message, Challenge)
    if (received["version"], received["tag"]) != (protocol.VERSION, credentials.tag):
        raise protocol.WireError("the server belongs to another job or version")
    return received


def hello(credentials: Credentials, received: Challenge, rank: int, host: str) -> Hello:
    proof = _proof(credentials, rank, received["nonce"])
    return Hello(
        t="hello", rank=rank, size=credentials.size, host=host, nonce=_nonce(), proof=proof
    )


def welcome(
    credentials: Credentials, sent: Challenge, received: Hello, taken: Container[int]
) -> Welcome:
    """Raises RefusedError unless the rank belongs. Without the secret it learns nothing more."""
    rank, size = received["rank"], received["size"]
    if not _proves(received["proof"], credentials, rank, sent["nonce"]):
        raise RefusedError("its ANYCOMM_TOKEN differs from rank 0's; set one on all")
    if size != credentials.size:
        raise RefusedError(
            f"its world has {size} ranks and rank 0's has {credentials.size}; give all ranks "
            "one WORLD_SIZE, and each job its own MASTER_PORT"
        )
    if rank in taken or not 0 <= rank < size:
        raise RefusedError(
            f"rank {rank} is taken; give each process its own RANK, and each job its own "
            "MASTER_PORT"
        )
    return Welcome(t="welcome", proof=_proof(credentials, "server", received["nonce"]))


def check_welcome(credentials: Credentials, sent: Hello, message: Message) -> Welcome:
    if message["t"] == "refused":
        raise RefusedError(protocol.parse(message, protocol.Refused)["reason"])
    received = protocol.parse(message, Welcome)
    if not _proves(received["proof"], credentials, "server", sent["nonce"]):
        raise protocol.WireError("the server does not have the job's secret")
    return received


def _nonce() -> str:
    return os.urandom(16).hex()


def _proof(credentials: Credentials, speaker: int | str, nonce: str) -> str:
    """Shows the side that chose `nonce` that `speaker`, a rank or the server, has the secret."""
    statement = ascii((credentials.tag, speaker, nonce)).encode()
    return hmac.digest(credentials.secret, statement, "sha256").hex()


def _proves(offered: str, credentials: Credentials, speaker: int | str, nonce: str) -> bool:
    return offered.isascii() and hmac.compare_digest(offered, _proof(credentials, speaker, nonce))
