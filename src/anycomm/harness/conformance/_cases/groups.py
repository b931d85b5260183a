"""Subgroups."""

from collections.abc import Callable

from anycomm.harness.conformance._calls import Call, Message, block_of, run_all
from anycomm.harness.conformance._cases.collectives import MIB
from anycomm.harness.conformance._cases.objects import UNEVEN, deliver_plain, gather_uneven
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial

SPLITS: dict[str, Callable[[int, int], tuple[int, int | None]]] = {
    "parity": lambda rank, size: (rank % 2, None),
    "reversed": lambda rank, size: (7, -rank),
    "uneven": lambda rank, size: (1000 * (rank == 0), (rank + 1) % size),
    "alone": lambda rank, size: (rank, 0),
}


def _has_members(sub: Trial, world_rank: int, members: list[int]) -> None:
    place = (members.index(world_rank), len(members))
    sub.equal((sub.rank, sub.size), place, "the subgroup's (rank, size)")
    sub.doing("all_gather_object(the parent's rank)")
    sub.equal(sub.comm.all_gather_object(world_rank), members)


@rule("split.calls", SPLITS)
def calls(t: Trial, name: str) -> None:
    """Ranks of one color form a communicator, ordered by key and then by rank, in which every call
    works with ranks relative to it. The parent goes on working."""
    given = [SPLITS[name](rank, t.size) for rank in t.ranks]
    color, key = given[t.rank]
    members = [rank for rank in t.ranks if given[rank][0] == color]
    members.sort(key=lambda rank: given[rank][1] or 0)
    with t.split(color, key) as sub:
        _has_members(sub, t.rank, members)
        sub.equal((sub.comm.backend, sub.comm.device), (t.comm.backend, t.comm.device), "its kind")
        run_all(sub)
        Call(sub, "all_reduce", block_of(sub, "all_reduce", MIB + 8, "int32"), "int32").run()
        gather_uneven(sub, UNEVEN["lengths"])
        deliver_plain(sub, "send_object", lambda src, dst: (src, dst), sub.last)
        sub.doing("barrier()")
        sub.comm.barrier()
        Call(t, "all_gather").run()


@rule("split.none")
def none(t: Trial) -> None:
    """A rank whose color is None gets None, and the others form their group without it."""
    t.doing("split(None) on every rank")
    t.equal(t.comm.split(None), None)
    if t.rank == 0:
        t.doing("split(None)")
        t.equal(t.comm.split(None), None)
        t.serial()  # stays in step with the data that the other ranks draw
    else:
        with t.split(0, 0) as sub:
            _has_members(sub, t.rank, t.ranks[1:])
            Call(sub, "all_reduce").run()
    Call(t, "all_reduce").run()


@rule("split.nested")
def nested(t: Trial) -> None:
    """A subgroup can be split, and closing it leaves its children open."""
    with t.split(0, -t.rank) as outer, outer.split(outer.rank // 2) as inner:
        start = outer.rank // 2 * 2
        _has_members(inner, t.rank, t.ranks[::-1][start : start + 2])
        Call(outer, "all_to_all").run()
        outer.doing("close()")
        outer.comm.close()
        Call(inner, "all_reduce").run()
        Call(inner, "sendrecv").run()


@rule("split.channel", ranks=2, host_order=True)
def channel(t: Trial) -> None:
    """A message on a subgroup never matches a receive on its parent, and collectives may be in
    flight on both."""
    with t.split(0) as sub:
        messages = [Message(t, 0, 1, (64,)), Message(sub, 0, 1, (64,))]
        ordered = messages if t.rank == 0 else messages[::-1]
        for message, work in [(message, message.post()) for message in ordered]:
            message.finish(work)
        for call in [Call(trial, "all_gather").start() for trial in (t, sub, t, sub)][::-1]:
            call.finish()


@rule("split.unchecked", check=False)
def unchecked(t: Trial) -> None:
    """Subgroups work with `check=False`, and one can be made after another is closed."""
    for color in (t.rank // 2, 0):
        with t.split(color, -t.rank) as sub:
            run_all(sub)
            sub.doing("barrier()")
            sub.comm.barrier()
