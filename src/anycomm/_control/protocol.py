"""The control plane's framing, and all its messages but those in `membership`.

A frame is a 4-byte length and a JSON object whose "t" gives its type. Nothing is unpickled.
If the length's top bit is set, the object is compressed by zlib.
The rendezvous, an entrance and the hub use the same frames, and begin with the same handshake.
"""

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import (
    Any,
    Literal,
    NotRequired,
    Required,
    TypedDict,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
)

Message = dict[str, Any]
"""A message whose fields have not been checked. `parse` gives it one of the types below."""
Outgoing = Mapping[str, object]
"""A `Message`, or any of the types below."""

T = TypeVar("T")

VERSION = 6

# The most bytes in a frame: from a peer that has proved nothing, from a rank, and to a rank.
HANDSHAKE_LIMIT = 512
RANK_LIMIT = 4 << 20
HUB_LIMIT = 256 << 20

MOST_RANKS = 1 << 20

_COMPRESSED = 1 << 31
_WORTH_COMPRESSING = 1024  # bytes


# The handshake. The server speaks first, so another program on its port is sent nothing.


class Challenge(TypedDict):
    t: Literal["challenge"]
    version: int
    tag: str
    nonce: str


class Hello(TypedDict):
    t: Literal["hello"]
    rank: int
    size: int
    host: str
    nonce: str
    proof: str


class Welcome(TypedDict):
    t: Literal["welcome"]
    proof: str
    host: NotRequired[str]


class Refused(TypedDict):
    t: Literal["refused"]
    reason: str
    may_pass: NotRequired[bool]  # the group at this address may be about to end


class Bye(TypedDict):
    """A rank leaves on purpose. A connection that ends without this is a lost rank."""

    t: Literal["bye"]


# The rendezvous


class AddressRecord(TypedDict):
    """Where rank 0's rendezvous server is. It travels by the launcher or the adopted group."""

    t: Literal["address"]
    tag: str
    secret: str | None  # in hex; None if it is ANYCOMM_TOKEN, which is never sent
    port: int  # 0 if all ranks are on one host
    host_name: str
    addresses: list[str]


class Expired(TypedDict):
    """A waiting process's deadline has passed, and it asks who is missing."""

    t: Literal["expired"]


class Redirect(TypedDict):
    """All ranks have arrived, and are to connect to the hub."""

    t: Literal["redirect"]
    secret: str | None  # in hex; None if the ranks already share one
    place: str | int  # an abstract socket's name, or a TCP port
    host: str | None  # for a port; None for the address at which this rank reached rank 0
    hub_id: str  # by which this rank finds the hub when it is rank 0 of a later group


class Failed(TypedDict):
    """What a waiting rank is to raise."""

    t: Literal["failed"]
    error: str
    ranks: list[int]
    text: str


# A lease, between a session's rank 0 and the hub on its host


class Granted(TypedDict):
    """The hub will run for as long as this connection is open."""

    t: Literal["granted"]
    room: int  # how many more ranks it has descriptors for


class OpenSession(TypedDict):
    """It comes with the descriptor of the listener on which the session's ranks will arrive."""

    t: Literal["session"]
    size: int
    secret: str  # in hex
    link_timeout: float


# From a rank to the hub. Ranks are numbered as `init` or `adopt` did, unless a field says
# otherwise. `group` is a communicator's key, and is 0 for the one that they returned.


class Open(TypedDict):
    t: Literal["open"]
    id: int
    members: list[int]


class Gather(TypedDict):
    t: Literal["gather"]
    group: int
    value: str
    among: NotRequired[list[int]]
    """The members that take part, if not all do."""


class Log(TypedDict):
    t: Literal["log"]
    group: int
    lane: int
    signatures: str  # in base64


class Differs(TypedDict):
    t: Literal["differs"]
    group: int
    lane: int
    number: int


class Wait(TypedDict, total=False):
    """A call that a rank is blocked in. Only a send or a receive has `peers`."""

    group: Required[int]
    name: Required[str]
    number: Required[int]
    text: Required[str]
    peers: list[int]


class Timeout(TypedDict):
    t: Literal["timeout"]
    group: int
    wait: Wait
    seconds: float
    may_leave: NotRequired[bool]  # it is in `close`, and needs nothing more of the other ranks
    goes_on: NotRequired[bool]  # only this wait has ended, so the answer is a Late


class Closing(TypedDict):
    """The rank will make no more calls."""

    t: Literal["closing"]
    group: int
    rank: int  # in the group, as are the peers below
    collectives: int
    abandoned: NotRequired[int]  # those of them that the other ranks need not make
    messages: list[tuple[int, int, int]]  # peer, sent, received


class RankState(TypedDict, total=False):
    last: str
    process: str
    counts: dict[str, int]  # of collectives, by group
    wait: Wait | None


class CallDescription(TypedDict, total=False):
    """It has only `early` if the rank no longer knows the call."""

    early: bool  # whether the mismatch was found before data moved
    call: str
    signature: int
    refusal: str | None
    outline: list[tuple[str, str, str]]  # of a container; empty unless the query asked for it


class Status(RankState):
    t: Literal["status"]


class Answer(RankState, CallDescription):
    t: Literal["answer"]
    query: int


# In both directions: a rank sends it, and the hub answers or passes it on.


class FaultNotice(TypedDict):
    t: Literal["fault"]
    fault: tuple[str, list[int], str, bool]  # the fields of a Fault


class Probing(TypedDict):
    """`rank` wants to hear of the messages that these peers send it. All count in the group."""

    t: Literal["probing"]
    group: int
    rank: int
    peers: list[int]


class Sent(TypedDict):
    """`rank` has sent `count` messages to a peer that is probing."""

    t: Literal["sent"]
    group: int
    rank: int
    peer: int
    count: int


class Dump(TypedDict):
    t: Literal["dump"]


class Ping(TypedDict):
    """The hub sends it back."""

    t: Literal["ping"]


class Closed(TypedDict):
    """The hub sends it once every member has, or to one that has timed out and may leave."""

    t: Literal["closed"]
    group: int
    absent: NotRequired[list[int]]


# From the hub to a rank


class Gathered(TypedDict):
    """Member i gave `values[index[i]]`. Most give equal values, so this keeps the answer small."""

    t: Literal["gathered"]
    group: int
    values: list[str]
    index: list[int]


class Late(TypedDict):
    """What the fault of a timeout would be. Nothing is broken."""

    t: Literal["late"]
    group: int
    fault: tuple[str, list[int], str, bool]


class Verified(TypedDict):
    t: Literal["verified"]
    group: int
    lane: int
    count: int


class Departed(TypedDict):
    t: Literal["departed"]
    group: int
    ranks: list[tuple[int, Closing]]


class StateQuery(TypedDict):
    t: Literal["state"]
    query: int


class CallQuery(TypedDict):
    t: Literal["describe"]
    query: int
    group: int
    lane: int
    number: int
    outline: NotRequired[Literal[True]]


class WireError(Exception):
    """The peer sent something that the protocol doesn't allow."""


_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(message: Outgoing, compress: bool = False) -> bytes:
    """Compressing pays for a message that is made once and sent to every rank."""
    body, flag = _to_json(message).encode(), 0
    # An Alarm looks for faults in the bytes themselves.
    if compress and len(body) > _WORTH_COMPRESSING and message["t"] != "fault":
        body, flag = zlib.compress(body), _COMPRESSED
    return (flag | len(body)).to_bytes(4, "big") + body


class Decoder:
    """Turns a stream of bytes into messages of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._data = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        """Decodes one message at a time, so `limit` may change between two, and keeps the rest."""
        self._data += data
        while len(self._data) >= 4:
            compressed, length = divmod(int.from_bytes(self._data[:4], "big"), _COMPRESSED)
            if length > self.limit:
                raise WireError(f"a message of {length} bytes is over the limit of {self.limit}")
            if len(self._data) < 4 + length:
                return
            body = self._data[4 : 4 + length]
            del self._data[: 4 + length]
            try:
                message = json.loads((self._inflate(body) if compressed else body).decode())
            except (ValueError, RecursionError, zlib.error) as error:
                raise WireError(f"a message is not JSON: {error}") from None
            if not isinstance(message, dict) or not isinstance(message.get("t"), str):
                raise WireError("a message has no type")
            yield message

    def _inflate(self, body: bytearray) -> bytes:
        inflater = zlib.decompressobj()
        data = inflater.decompress(body, self.limit)
        if not inflater.eof:
            raise WireError(f"a compressed message is cut short, or over the limit of {self.limit}")
        return data


def parse(message: Message, kind: type[T]) -> T:
    """The same message, once its fields are known to be those of `kind`. Others are ignored."""
    if (field := _bad_field(message, kind)) is not None:
        raise WireError(f"the field {field!r} of a {kind.__name__} message is missing or wrong")
    return cast(T, message)


_Test = Callable[[Any], bool]


def _bad_field(value: Message, kind: Any) -> str | None:
    for name, required, test in _fields(kind):
        if not (test(value[name]) if name in value else not required):
            return name
    return None


@functools.cache
def _fields(kind: Any) -> list[tuple[str, bool, _Test]]:
    hints = kind.__annotations__.items()
    return [(name, name in kind.__required_keys__, _test_for(hint)) for name, hint in hints]


def _test_for(hint: Any) -> _Test:
    """Whether a value that came from JSON has this type."""
    origin: object = get_origin(hint)
    if origin is Literal:
        allowed = get_args(hint)
        return lambda value: value in allowed
    parts = [_test_for(part) for part in get_args(hint)]
    if origin in (Required, NotRequired):
        return parts[0]
    if origin in (Union, UnionType):
        return lambda value: any(part(value) for part in parts)
    if hint == list[int]:  # such as all the ranks, so this takes no step in Python for each
        return lambda value: type(value) is list and {*map(type, value)} <= {int}
    if origin is list:
        return lambda value: type(value) is list and all(map(parts[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(map(parts[1], value.values()))
    if origin is tuple:
        return lambda value: (
            type(value) is list
            and len(value) == len(parts)
            and all(part(item) for part, item in zip(parts, value, strict=True))
        )
    if hasattr(hint, "__required_keys__"):
        return lambda value: type(value) is dict and _bad_field(value, hint) is None
    types = (int, float) if hint is float else (hint,)
    return lambda value: type(value) in types
