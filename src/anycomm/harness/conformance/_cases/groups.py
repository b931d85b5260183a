"""Subgroups."""

from collections.abc import Callable
from itertools import product

from anycomm.harness.conformance._calls import Call, Message, block_of, run_all
from anycomm.harness.conformance._cases.collectives import MIB, segmented
from anycomm.harness.conformance._cases.objects import UNEVEN, all_gather_uneven, deliver_plain
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context

SPLITS: dict[str, Callable[[int, int], tuple[int, int | None]]] = {
    "parity": lambda rank, size: (rank % 2, None),
    "reversed": lambda rank, size: (7, -rank),
    "uneven": lambda rank, size: (1000 * (rank == 0), (rank + 1) % size),
    "alone": lambda rank, size: (rank, 0),
}


def _has_members(sub: Context, world_rank: int, members: list[int]) -> None:
    place = (members.index(world_rank), len(members))
    sub.expect_equal((sub.rank, sub.size), place, "the subgroup's (rank, size)")
    sub.step("all_gather_object(the parent's rank)")
    sub.expect_equal(sub.comm.all_gather_object(world_rank), members)


@rule("split.calls", SPLITS)
def calls(ctx: Context, name: str) -> None:
    """Ranks of one color form a communicator, ordered by key and then by rank, in which every call
    works with ranks relative to it. The parent goes on working."""
    given = [SPLITS[name](rank, ctx.size) for rank in ctx.ranks]
    color, key = given[ctx.rank]
    members = [rank for rank in ctx.ranks if given[rank][0] == color]
    members.sort(key=lambda rank: given[rank][1] or 0)
    with ctx.split(color, key) as sub:
        _has_members(sub, ctx.rank, members)
        sub.expect_equal(
            (sub.comm.backend, sub.comm.device), (ctx.comm.backend, ctx.comm.device), "its kind"
        )
        run_all(sub)
        Call(sub, "all_reduce", block_of(sub, "all_reduce", MIB + 8, "int32"), "int32").run()
        for nbytes, op in product(segmented(sub), ("all_gather", "reduce_scatter")):
            Call(sub, op, block_of(sub, op, nbytes, "int32"), "int32").run()
        all_gather_uneven(sub, UNEVEN["lengths"])
        deliver_plain(sub, "send_object", lambda src, dst: (src, dst), sub.last)
        sub.step("barrier()")
        sub.comm.barrier()
        Call(ctx, "all_gather").run()


@rule("split.none")
def none(ctx: Context) -> None:
    """A rank whose color is None gets None, and the others form their group without it."""
    ctx.step("split(None) on every rank")
    ctx.expect_equal(ctx.comm.split(None), None)
    if ctx.rank == 0:
        ctx.step("split(None)")
        ctx.expect_equal(ctx.comm.split(None), None)
        ctx.serial()  # stays in step with the data that the other ranks draw
    else:
        with ctx.split(0, 0) as sub:
            _has_members(sub, ctx.rank, ctx.ranks[1:])
            Call(sub, "all_reduce").run()
    Call(ctx, "all_reduce").run()


@rule("split.nested")
def nested(ctx: Context) -> None:
    """A subgroup can be split, and closing it leaves its children open."""
    with ctx.split(0, -ctx.rank) as outer, outer.split(outer.rank // 2) as inner:
        start = outer.rank // 2 * 2
        _has_members(inner, ctx.rank, ctx.ranks[::-1][start : start + 2])
        Call(outer, "all_to_all").run()
        outer.step("close()")
        outer.comm.close()
        Call(inner, "all_reduce").run()
        Call(inner, "sendrecv").run()


@rule("split.channel", ranks=2, host_order=True)
def channel(ctx: Context) -> None:
    """A message on a subgroup never matches a receive on its parent, and collectives may be in
    flight on both."""
    with ctx.split(0) as sub:
        messages = [Message(ctx, 0, 1, (64,)), Message(sub, 0, 1, (64,))]
        ordered = messages if ctx.rank == 0 else messages[::-1]
        for message, work in [(message, message.post()) for message in ordered]:
            message.finish(work)
        for call in [Call(context, "all_gather").start() for context in (ctx, sub, ctx, sub)][::-1]:
            call.finish()


@rule("split.unchecked", check=False)
def unchecked(ctx: Context) -> None:
    """Subgroups work with `check=False`, and one can be made after another is closed."""
    for color in (ctx.rank // 2, 0):
        with ctx.split(color, -ctx.rank) as sub:
            run_all(sub)
            sub.step("barrier()")
            sub.comm.barrier()
