"""A process's side of an entrance: find it, prove the secret, and wait to be sent to a session."""

import contextlib
import errno
import socket
import time
from collections.abc import Callable

from anycomm._control import address as addresses
from anycomm._control import handshake, meeting, membership, protocol, sockets
from anycomm._control.address import Address, AddressError
from anycomm._control.client import Client
from anycomm._control.handshake import RefusedError
from anycomm._control.hub_lease import HubLease
from anycomm._control.meeting import Deadline
from anycomm._control.membership import Formed, Terms
from anycomm._control.protocol import Challenge
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

ATTEMPT_SECONDS = 3.0
TAKEN_SECONDS = 3.0
"""How long a port or a rank may stay taken, by a group that is ending, before that is an error."""
_REPLY_SECONDS = 2.0
"""How long the hub gets to reply even when the deadline has passed."""


class _NotYetError(Exception):
    """The attempt is to be repeated. The text says why it failed."""

    def __init__(self, text: str, patience: float = float("inf"), expected: bool = False) -> None:
        super().__init__(text)
        self.patience = patience
        """For how long, at most."""
        self.expected = expected
        """It is no cause for a notice: rank 0 may just be late."""


class Entry:
    """One process's way into a group. Its connection must last until it has joined the session.

    `where` is an address, or the name of a launcher's abstract socket. `accept` is given a
    newcomer's terms, and raises if it can't meet them.
    """

    def __init__(
        self,
        where: Address | str,
        request: membership.Enter,
        deadline: Deadline,
        accept: Callable[[Terms], None],
        hub_id: str | None,
    ) -> None:
        self._where, self._request, self._deadline = where, request, deadline
        self._accept, self._hub_id = accept, hub_id
        self._label = str(where) if isinstance(where, Address) else "anycomm run"
        rank = request["rank"]
        self._who = "this newcomer" if rank is None else f"rank {rank}"
        self._listens = isinstance(where, Address) and not where.invited and rank == 0
        self._port_problem = ""
        self.secret = where.secret if isinstance(where, Address) else b""
        self.lease: HubLease | None = None
        self.client: Client | None = None

    def close(self) -> None:
        self._hang_up()
        if self.lease:
            self.lease.close()

    def _hang_up(self) -> None:
        if self.client:
            sockets.reset(self.client.sock)
            self.client = None

    def wait(self) -> Formed:
        deadline = self._deadline
        while True:
            try:
                return self._attempt()
            except RefusedError as error:
                raise CommError(self._refusal(str(error))) from None
            except _NotYetError as delay:
                self._hang_up()
                if deadline.spent() >= min(delay.patience, deadline.timeout):
                    raise self._giving_up(delay) from None
                deadline.notice(self._who, "" if delay.expected else str(delay))
            # Retry quickly at first, for start-up time, and less often if rank 0 is late.
            time.sleep(deadline.left(min(0.002 + deadline.spent() / 50, 0.1)))

    def _refusal(self, reason: str) -> str:
        return f"the group at {self._label} turned this process away, as {reason}"

    def _giving_up(self, delay: _NotYetError) -> CommError:
        if delay.patience < float("inf"):
            return CommError(str(delay))
        text = f"{self._who} did not get into a group within {self._deadline.timeout:g} s: {delay}"
        return CommTimeoutError(text, [0] * (delay.expected and self._request["rank"] is not None))

    def _attempt(self) -> Formed:
        try:
            challenge = self._find()
            assert self.client
            credentials = handshake.entrance_credentials(self.secret)
            self.client.authenticate(credentials, challenge, 0, "", self._seconds())
            self.client.send(self._request)
        except protocol.WireError as error:
            raise CommError(f"what answered at {self._label} can't be trusted: {error}") from None
        except OSError as error:  # such as when a flood of strangers has crowded it out
            raise _NotYetError(f"{self._label} broke off the handshake ({error!r})") from None
        try:
            return self._await_answer(self.client)
        except CommError:  # one kind is also a TimeoutError
            raise
        except TimeoutError:
            text = f"the hub of the group at {self._label} has stopped answering"
            raise CommTimeoutError(text) from None
        except (OSError, protocol.WireError) as error:
            text = f"the hub of the group at {self._label} has ended, or its host is lost ({error})"
            raise PeerLostError(text) from None

    def _seconds(self) -> float:
        return max(self._deadline.left(), _REPLY_SECONDS)

    def _await_answer(self, client: Client) -> Formed:
        deadline = self._deadline
        while True:
            if (reply := client.receive(deadline.timeout - deadline.spent())) is None:
                client.send(protocol.Expired(t="expired"))  # only the hub knows who is missing
                reply = client.expect(_REPLY_SECONDS)
            if reply["t"] == "terms":
                self._accept(protocol.parse(reply, Terms))
                client.send(membership.Ready(t="ready"))
            elif reply["t"] == "refused":
                refusal = protocol.parse(reply, protocol.Refused)
                if not refusal.get("may_pass"):
                    raise RefusedError(refusal["reason"])
                patience = TAKEN_SECONDS if isinstance(self._where, Address) else float("inf")
                raise _NotYetError(self._refusal(refusal["reason"]), patience)
            elif reply["t"] == "failed":
                failure = protocol.parse(reply, protocol.Failed)
                text = f"{self._who} did not get into the group at {self._label}: {failure['text']}"
                raise meeting.to_error({**failure, "text": text})
            else:
                return protocol.parse(reply, Formed)

    # Finding the entrance

    def _find(self) -> Challenge:
        where = self._where
        if not isinstance(where, Address):
            return self._go_local(where, "its hub has ended")
        challenge = self._greet(self._dial(self._listen(where)))
        if where.secret:
            return challenge
        assert self.client
        name = addresses.local_name(self.client.sock.getpeername()[:2])
        return self._go_local(name, "it gave no token, and the group has one")

    def _go_local(self, name: str, if_absent: str) -> Challenge:
        self._hang_up()
        try:
            return self._greet(sockets.connect_locally(name))
        except PermissionError:
            raise RefusedError("it gave no token, and the group is another user's") from None
        except ConnectionRefusedError:
            raise _NotYetError(self._refusal(if_absent), patience=0.2) from None

    def _listen(self, where: Address) -> Address:
        """Rank 0 opens the entrance. Gives the address at which this process reaches it."""
        size = self._request["size"]
        if not self._listens or size is None:
            return where
        try:
            with addresses.listening(where.host, where.port, where.secret) as listeners:
                self.lease = HubLease(self._hub_id, size, self._deadline.timeout)
                self.lease.open_entrance(listeners, where.secret, "rank 0")
                bound = listeners[0].getsockname()[0]
        except OSError as error:
            self._port_problem = f"rank 0 can't listen at {where} ({error.strerror})"
            if error.errno != errno.EADDRINUSE:
                raise AddressError(f"{self._port_problem}; choose another address") from None
            return where  # whoever has the port may say why
        self._listens, self._port_problem = False, ""
        self._where = where._replace(host="127.0.0.1" if bound in ("::", "0.0.0.0") else bound)
        return self._where

    def _dial(self, where: Address) -> socket.socket:
        try:
            sock = sockets.connect(where.host, where.port, min(self._seconds(), ATTEMPT_SECONDS))
        except (socket.gaierror, UnicodeError):
            raise self._absence(f"the host name {where.host!r} does not resolve here") from None
        except ConnectionRefusedError:
            if where.invited:
                raise CommError(
                    f"the invitation to {where} has been closed, or the process that made it has "
                    "ended, or it was made with no host= and this is another host"
                ) from None
            text = f"nothing listens on {where}; check that rank 0 was started, and calls connect"
            raise self._absence(text, expected=True) from None
        except OSError as error:
            why = error.strerror or "no answer"
            text = f"{where} can't be reached ({why}); check routes and firewalls"
            raise self._absence(text) from None
        with contextlib.suppress(OSError):
            if sock.getsockname() == sock.getpeername():  # TCP may give a dialler that very port
                sockets.reset(sock)
                raise self._absence(f"nothing listens on {where}", expected=True)
        return sock

    def _greet(self, sock: socket.socket) -> Challenge:
        self.client = Client(sock, self._request["link_timeout"])
        taken = f"{self._label} is taken by another program or job; choose a free port"
        try:
            seconds = min(self._seconds(), ATTEMPT_SECONDS) if not self.lease else self._seconds()
            challenge = protocol.parse(self.client.expect(seconds), Challenge)
        except (TimeoutError, protocol.WireError):
            raise self._absence(taken) from None
        if challenge["version"] != protocol.VERSION:
            raise RefusedError(
                f"it speaks version {protocol.VERSION} of the control protocol, and the group "
                f"version {challenge['version']}; install one version of anycomm for all"
            )
        if challenge["tag"] != handshake.ENTRANCE_TAG:
            raise self._absence(taken)
        return challenge

    def _absence(self, text: str, expected: bool = False) -> _NotYetError:
        if self._port_problem:
            return _NotYetError(f"{self._port_problem}; choose a free port", TAKEN_SECONDS)
        return _NotYetError(text, expected=expected)
