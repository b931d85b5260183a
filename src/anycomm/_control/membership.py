"""The messages that say who is in a group. `protocol` has their framing, and all the others."""

from typing import Literal, TypedDict

# On a lease

Owner = Literal["rank 0", "invitation", "launcher"]


class OpenEntrance(TypedDict):
    """It comes with the descriptors of the listeners at which processes will ask to join.

    A Bye on the lease closes the entrance.
    """

    t: Literal["entrance"]
    size: int
    secret: str  # in hex; if it is empty, only the hub's own user on its host is admitted
    owner: Owner


class Absent(TypedDict):
    """The launcher will start no other process for this rank."""

    t: Literal["absent"]
    rank: int


class Members(TypedDict):
    """To the launcher, whenever a group has formed. Processes have the numbers that it gave."""

    t: Literal["members"]
    processes: list[int]
    left_out: list[int]


# At an entrance, after the handshake


class Enter(TypedDict):
    """The answer is a Refused, a Failed or a Formed. A newcomer first gets the Terms."""

    t: Literal["enter"]
    rank: int | None
    size: int | None
    link_timeout: float
    process: int | None  # the launcher's number for it


class Terms(TypedDict):
    """What a newcomer must agree to. Rank 0 tells the hub."""

    t: Literal["terms"]
    backend: str
    device: str  # its kind
    check: bool | None
    two_levels: bool
    host: str | None  # the only one that the backend reaches


class Ready(TypedDict):
    """The newcomer has loaded the backend, so the members won't have to wait for that."""

    t: Literal["ready"]


class Formed(TypedDict):
    """A new session awaits this process. It keeps this connection until it has joined that."""

    t: Literal["formed"]
    rank: int
    size: int
    newcomer: bool
    tag: str
    place: str | int  # as in a Redirect
    host: str | None


# Rebuilding, on a session's connection


class Rebuild(TypedDict):
    """A rank's vote. The answer is a Formed, an Unchanged or a Failed; an Expired hastens it."""

    t: Literal["rebuild"]
    min_size: int
    broken: bool


class Unchanged(TypedDict):
    t: Literal["unchanged"]


class Delayed(TypedDict):
    """Why a rebuild is taking long."""

    t: Literal["delayed"]
    text: str


class LeftOut(TypedDict):
    """The others have gone on, and the hub no longer listens to this rank."""

    t: Literal["left_out"]
    text: str


class Resign(TypedDict):
    """The rank will take part in no rebuild, though communicators from `split` may go on."""

    t: Literal["resign"]


class Newcomers(TypedDict):
    t: Literal["newcomers"]
    waiting: bool
