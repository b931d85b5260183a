"""Seeded random programs. Every rank draws the same one, and it is portable to NCCL."""

import random

from anycomm._dtypes import reductions_of
from anycomm.harness.conformance._calls import Call, Message, block_of, exchange
from anycomm.harness.conformance._cases import objects
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial
from anycomm.harness.operations import OPERATIONS

STEPS = 40


def _collective(t: Trial, rng: random.Random, own: random.Random) -> Call:
    name, dtype = rng.choice(list(OPERATIONS)), rng.choice(t.dtypes)
    block = block_of(t, name, int(2 ** rng.uniform(0, 18)), dtype)
    reduction, root = rng.choice(reductions_of(dtype)), rng.randrange(t.size)
    # What ranks needn't agree on is drawn by each for itself.
    strided = t.on_host and t.has_views(dtype) and own.random() < 0.2
    layout = "stepped" if strided else "contiguous"
    out = own.choice(("given", "none"))
    return Call(t, name, block, dtype, reduction, root=root, out=out, layouts=(layout, layout))


def _step(t: Trial, rng: random.Random, own: random.Random, pending: list[Call]) -> None:
    def message(src: int, dst: int) -> Message:
        return Message(t, src, dst, (int(2 ** rng.uniform(0, 16)),), rng.choice(t.dtypes))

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
            _collective(t, rng, own).run()
        case "async":
            pending.append(_collective(t, rng, own).start())
        case "exchange":
            exchange(t, [message(*rng.choices(t.ranks, k=2)) for _ in range(rng.randint(1, 6))])
        case "send" if t.size > 1:
            message(*rng.sample(t.ranks, 2)).run()
        case "object":
            call, root = rng.choice(objects.CALLS), rng.randrange(t.size)
            length = int(2 ** rng.uniform(0, 15))
            objects.deliver_plain(t, call, lambda src, dst: f"{src}>{dst}" * length, root)
        case "uneven":
            move = rng.choice((objects.gather_uneven, objects.swap_uneven))
            move(t, rng.choice(list(objects.UNEVEN.values())))
        case _:
            t.doing("barrier()")
            t.comm.barrier()


def _run(world: Trial, sub: Trial | None = None) -> None:
    pick, own = random.Random(str(world.key)), random.Random(f"{world.key} {world.rank}")
    scripts = [(t, random.Random(f"{t.key} steps")) for t in (world, sub) if t]
    pending: list[Call] = []
    for _ in range(STEPS):
        _step(*pick.choice(scripts), own, pending)
        while pending and own.random() < 0.2:
            pending.pop(own.randrange(len(pending))).finish()
    own.shuffle(pending)
    for call in pending:
        call.finish()


@rule("program.random", "123")
def checked(t: Trial, variant: str) -> None:
    """A random program of mixed calls, blocking and async, agrees with the reference throughout."""
    _run(t)


@rule("program.unchecked", "12", check=False)
def unchecked(t: Trial, variant: str) -> None:
    """A random program agrees with the reference under `check=False`."""
    _run(t)


@rule("program.checked", check=True)
def strict(t: Trial) -> None:
    """A random program agrees with the reference under `check=True`."""
    _run(t)


@rule("program.groups", ranks=2)
def groups(t: Trial) -> None:
    """A random program on a communicator and a subgroup, by turns, agrees with the reference."""
    with t.split(t.rank // 3, -t.rank) as sub:
        _run(t, sub)
