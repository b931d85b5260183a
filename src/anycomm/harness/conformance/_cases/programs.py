"""Seeded random programs. Every rank draws the same one, and it is portable to NCCL."""

import random

from anycomm._dtypes import reductions_of
from anycomm.harness.conformance._calls import Call, Message, block_of, exchange
from anycomm.harness.conformance._cases import objects
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.operations import OPERATIONS

STEPS = 40


def _collective(ctx: Context, rng: random.Random, own: random.Random) -> Call:
    name, dtype = rng.choice(list(OPERATIONS)), rng.choice(ctx.dtypes)
    block = block_of(ctx, name, int(2 ** rng.uniform(0, 18)), dtype)
    reduction, root = rng.choice(reductions_of(dtype)), rng.randrange(ctx.size)
    # Each rank draws its own layout and form of `out`, since the ranks needn't agree on them.
    strided = ctx.on_host and ctx.has_views(dtype) and own.random() < 0.2
    layout = "stepped" if strided else "contiguous"
    out = own.choice(("given", "none"))
    return Call(ctx, name, block, dtype, reduction, root=root, out=out, layouts=(layout, layout))


def _step(ctx: Context, rng: random.Random, own: random.Random, pending: list[Call]) -> None:
    def message(src: int, dst: int) -> Message:
        return Message(ctx, src, dst, (int(2 ** rng.uniform(0, 16)),), rng.choice(ctx.dtypes))

    kinds = {
        "blocking": 8,
        "async": 6,
        "exchange": 2,
        "send": 2,
        "object": 2,
        "uneven": 1,
        "wait": 1,
    }
    match rng.choices(list(kinds), list(kinds.values()))[0]:
        case "blocking":
            _collective(ctx, rng, own).run()
        case "async":
            pending.append(_collective(ctx, rng, own).start())
        case "exchange":
            exchange(ctx, [message(*rng.choices(ctx.ranks, k=2)) for _ in range(rng.randint(1, 6))])
        case "send" if ctx.size > 1:
            message(*rng.sample(ctx.ranks, 2)).run()
        case "object":
            call, root = rng.choice(objects.CALLS), rng.randrange(ctx.size)
            length = int(2 ** rng.uniform(0, 15))
            objects.deliver_plain(ctx, call, lambda src, dst: f"{src}>{dst}" * length, root)
        case "uneven":
            move = rng.choice((objects.all_gather_uneven, objects.all_to_all_uneven))
            move(ctx, rng.choice(list(objects.UNEVEN.values())))
        case _:
            ctx.step("barrier()")
            ctx.comm.barrier()


def _run(world: Context, sub: Context | None = None) -> None:
    pick, own = random.Random(str(world.key)), random.Random(f"{world.key} {world.rank}")
    scripts = [(ctx, random.Random(f"{ctx.key} steps")) for ctx in (world, sub) if ctx]
    pending: list[Call] = []
    for _ in range(STEPS):
        _step(*pick.choice(scripts), own, pending)
        while pending and own.random() < 0.2:
            pending.pop(own.randrange(len(pending))).finish()
    own.shuffle(pending)
    for call in pending:
        call.finish()


@rule("program.random", "123")
def checked(ctx: Context, variant: str) -> None:
    """A random program of mixed calls, blocking and async, agrees with the reference throughout."""
    _run(ctx)


@rule("program.unchecked", "12", check=False)
def unchecked(ctx: Context, variant: str) -> None:
    """A random program agrees with the reference under `check=False`."""
    _run(ctx)


@rule("program.checked", check=True)
def strict(ctx: Context) -> None:
    """A random program agrees with the reference under `check=True`."""
    _run(ctx)


@rule("program.groups", ranks=2)
def groups(ctx: Context) -> None:
    """A random program on a communicator and a subgroup, by turns, agrees with the reference."""
    with ctx.split(ctx.rank // 3, -ctx.rank) as sub:
        _run(ctx, sub)
