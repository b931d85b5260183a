"""What both sides of a rendezvous need: its name, its deadline, and the errors that can travel."""

import os
import sys

from anycomm._control import network
from anycomm._control.protocol import Failed
from anycomm._core import clock
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

_ERRORS = {kind.__name__: kind for kind in (CommError, CommTimeoutError, PeerLostError)}
_NOTICE_SECONDS = 10.0
HOST_BYTES = 100


class Deadline:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._start = clock.now()
        self._noticed = False
        self.likely_cause = ""
        """What `notice` prints when it is given no cause."""

    def spent(self) -> float:
        return clock.now() - self._start

    def left(self, at_most: float = 86400.0) -> float:
        return max(0.0, min(self.timeout - self.spent(), at_most))

    def notice(self, who: str, cause: str) -> None:
        """Print once why the wait is long. The cause may pass, but the timeout can be far off."""
        cause = cause or self.likely_cause
        if cause and not self._noticed and self.spent() > _NOTICE_SECONDS:
            self._noticed = True
            print(f"anycomm: {who} is still waiting: {cause}", file=sys.stderr, flush=True)


def this_host() -> str:
    """In at most HOST_BYTES."""
    return network.host_label(network.host_key())


def socket_name(identity: str) -> str:
    """The abstract socket of the rendezvous server with this identity."""
    return f"anycomm-rendezvous-{os.geteuid()}-{network.digest(identity)}"


def to_message(error: CommError) -> Failed:
    return Failed(t="failed", error=type(error).__name__, ranks=list(error.ranks), text=str(error))


def to_error(message: Failed) -> CommError:
    return _ERRORS.get(message["error"], CommError)(message["text"], message["ranks"])
