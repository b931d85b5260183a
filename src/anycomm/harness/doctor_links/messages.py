"""What the coordinator, the agents and their testers say, in the control plane's frames."""

from typing import Literal, TypedDict

BEAT_SECONDS = 1.0


class Beat(TypedDict):
    """Both sides send it regularly: silence on a sound connection means a hung process."""

    t: Literal["beat"]


# From an agent to the coordinator


class Arrival(TypedDict):
    t: Literal["arrival"]
    name: str
    node: str  # Slurm's name for the host, or empty
    address: str  # by which it reaches the coordinator; empty on the coordinator's host
    ranks_here: int  # 0 if the launcher doesn't say
    backends: list[str]  # those that it can use, the preferred first


class Done(TypedDict):
    """The answer to a Load, a Test or a Locate."""

    t: Literal["done"]
    id: str
    value: str | list[float] | None  # a Locate's record; a Test's Reading, and the starved share
    error: str
    spent: bool  # this rank can make no more tests


class Leaving(TypedDict):
    t: Literal["leaving"]
    why: Literal["terminated", "unreachable"]  # it got SIGTERM, or has given this coordinator up


# From the coordinator to an agent


class Standbys(TypedDict):
    """Who takes over, in order, if the coordinator is lost."""

    t: Literal["standbys"]
    places: list[tuple[int, str, str]]  # rank, host name, address
    hosts: list[tuple[str, list[int]]]  # each name, with its ranks; only a standby is told


class Load(TypedDict):
    t: Literal["load"]
    id: str
    backend: str
    needed: bool  # false if this rank needs no tester any more


class Test(TypedDict):
    t: Literal["test"]
    id: str
    side: int  # this rank's number in the pair
    peer: int
    address: str  # of side 0; empty for the coordinator's host
    again: bool


class End(TypedDict):
    t: Literal["end"]
    status: int


# Between the two testers of a pair, through their agents and the coordinator


class Relay(TypedDict):
    t: Literal["relay"]
    id: str
    peer: int  # the rank that it is for
    data: str  # in hex


# From an agent to its tester, besides Load and Test


class Locate(TypedDict):
    """Broadcast rank 0's record, if the launcher offers a way."""

    t: Literal["locate"]
    id: str
    record: str  # in hex; empty on the other ranks
