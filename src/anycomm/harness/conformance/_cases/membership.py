"""Groups that meet without the launcher, and groups that go on after a loss."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import anycomm
from anycomm import CommError, CommTimeoutError, PeerLostError, _introspect
from anycomm.harness.conformance._calls import Call, Message, run_all
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.plugin._registry import registry


def _needs_no_launcher(ctx: Context) -> None:
    bound = registry().backend(ctx.comm.backend).needs_mpirun
    ctx.skip_if(bound, "it reaches only the ranks of an MPI launcher")


@contextlib.contextmanager
def _invitation(ctx: Context, size: int) -> Iterator[str]:
    """The last rank makes it."""
    _needs_no_launcher(ctx)
    host = None if _introspect.one_host(ctx.comm) else _introspect.address(ctx.comm)
    ctx.step("invite()")
    with contextlib.ExitStack() as stack:
        own = ctx.rank == ctx.last and stack.enter_context(anycomm.invite(size, host=host))
        yield ctx.runner.gather(str(own))[-1]
        ctx.runner.gather()


def _connect(ctx: Context, address: str, rank: int | None, **options: Any) -> Context:
    ctx.step(f"connect(rank={rank})")
    same = {"backend": ctx.comm.backend, "device": ctx.comm.device, "timeout": ctx.timeout}
    return ctx.with_comm(ctx.own(anycomm.connect(address, rank, **same, **options)), 0)


def _rebuild(ctx: Context, **options: Any) -> Context:
    ctx.step(f"rebuild({', '.join(f'{name}={value}' for name, value in options.items())})")
    return ctx.with_comm(ctx.own(ctx.comm.rebuild(**options)), 0)


def _works(ctx: Context, new: Context, members: list[int], previous: list[int | None]) -> None:
    """`members` are ranks of `ctx`. It closes the new communicator."""
    comm, new = new.comm, ctx.with_comm(new.comm, 1)
    new.expect_equal((comm.rank, comm.size), (members.index(ctx.rank), len(members)), "its place")
    new.expect_equal(comm.previous_ranks, tuple(previous), "previous_ranks")
    new.expect_equal((comm.backend, comm.device), (ctx.comm.backend, ctx.comm.device), "its kind")
    new.step("all_gather_object(the launcher's rank)")
    new.expect_equal(comm.all_gather_object(ctx.rank), members)
    run_all(new)
    new.step("close()")
    comm.close()


@rule("connect.invitation")
def invitation(ctx: Context) -> None:
    """An invitation and a rank are enough to form a group, in which every call works. The
    environment is unchanged, and the launcher's communicator goes on."""
    before = dict(os.environ)
    with _invitation(ctx, ctx.size) as address:
        new = _connect(ctx, address, ctx.last - ctx.rank)
    _works(ctx, new, ctx.ranks[::-1], [*ctx.ranks])
    changed = {name for name, _ in before.items() ^ os.environ.items()}
    ctx.expect(not changed, f"it changed the variables {sorted(changed)}")
    Call(ctx, "all_reduce").run()


@rule("connect.address")
def address(ctx: Context) -> None:
    """So are an address and a token. A wrong token, or a rank that is taken, is turned away, and
    the group goes on."""
    _needs_no_launcher(ctx)
    host = _introspect.address(ctx.comm)
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, 0), family=family) as probe:
        offer = f"{shown}:{probe.getsockname()[1]}", secrets.token_hex()
    where, token = ctx.runner.gather(offer)[0]
    new = _connect(ctx, where, ctx.rank, size=ctx.size, token=token)
    for given, reason in ((token[::-1], "token"), (token, "is taken")):
        intrude = partial(anycomm.connect, where, ctx.last, ctx.size, token=given)
        error = ctx.expect_raises(CommError, "connect() as an intruder", intrude)
        ctx.expect(reason in str(error) and given not in str(error), f"the error is: {error}")
    ctx.runner.gather()
    _works(ctx, new, ctx.ranks, [*ctx.ranks])


@rule("connect.several", ranks=2)
def several(ctx: Context) -> None:
    """A process can be in several groups at once, and a failure in one breaks no other."""
    with _invitation(ctx, ctx.size) as first, _invitation(ctx, 2) as second:
        everyone = _connect(ctx, first, ctx.rank)
        if ctx.rank < 2:
            pair = _connect(ctx, second, 1 - ctx.rank)
            Message(pair, 0, 1).run()
            pair.step("barrier()")
            pair.comm.barrier()
    if ctx.rank < 2:
        pair.comm.abort()
        pair.comm.close()
    ctx.runner.gather()
    _works(ctx, everyone, ctx.ranks, [*ctx.ranks])
    Call(ctx, "all_reduce").run()


@rule("rebuild.unchanged")
def unchanged(ctx: Context) -> None:
    """With nobody lost, nobody waiting and nothing broken, `rebuild` gives the communicator itself.
    A backend that needs an MPI launcher refuses it. Either way the communicator goes on."""
    call = Call(ctx, "all_reduce").start()
    ctx.step("rebuild()")
    if registry().backend(ctx.comm.backend).needs_mpirun:
        ctx.expect_raises(anycomm.BackendUnavailableError, "rebuild()", ctx.comm.rebuild)
    else:
        ctx.expect(ctx.comm.rebuild() is ctx.comm, "it gave another communicator")
    call.finish()
    ctx.expect_equal(ctx.comm.previous_ranks, tuple(ctx.ranks), "previous_ranks")
    Call(ctx, "all_gather").run()


@rule("rebuild.after", ("abort", "mismatch", "timeout"), ranks=2)
def after(ctx: Context, failure: str) -> None:
    """After a failure that all ranks survive, all are in the new communicator, in their order. The
    old one is closed."""
    with _invitation(ctx, ctx.size) as address:
        old = _connect(ctx, address, ctx.rank, check=True)
        Call(old, "all_reduce").run()
        old.step("barrier()")
        old.comm.barrier()
    comm, odd = old.comm, ctx.rank == ctx.last
    if failure == "mismatch":
        x = ctx.array((2 + odd,))
        old.expect_raises(CommError, "all_gather() of other lengths", lambda: comm.all_gather(x))
    elif not odd:
        seconds = 0.15 if failure == "timeout" else None
        old.expect_raises(CommError, "barrier(), alone", lambda: comm.barrier(timeout=seconds))
    elif failure == "abort":
        comm.abort()
    ctx.runner.gather()
    new = _rebuild(old)
    old.expect_raises(CommError, "barrier() on the old communicator", comm.barrier)
    _works(ctx, new, ctx.ranks, [*ctx.ranks])


@rule("rebuild.newcomer", ranks=2)
def newcomer(ctx: Context) -> None:
    """A process that connects with no rank follows the members, once they rebuild."""
    with _invitation(ctx, ctx.size - 1) as address:
        if ctx.rank == 0:
            new = _connect(ctx, address, None)
        else:
            new = _rebuild(_connect(ctx, address, ctx.rank - 1), min_size=ctx.size)
    _works(ctx, new, [*ctx.ranks[1:], 0], [*ctx.ranks[:-1], None])


@rule("rebuild.left_out", ranks=3)
def left_out(ctx: Context) -> None:
    """A rank that doesn't come in time is left out, and gets an error when it tries to go on."""
    with _invitation(ctx, ctx.size) as address:
        old = _connect(ctx, address, ctx.rank)
    if ctx.rank == 0:
        old.comm.abort()
        ctx.wait_for("rebuilt", ctx.ranks[1:])
        error = old.expect_raises(CommError, "rebuild(), too late", old.comm.rebuild)
        ctx.expect("left out" in str(error), f"the error is: {error}")
        ctx.runner.publish("refused")
        return
    with contextlib.suppress(CommError):
        old.comm.barrier()
    ctx.runner.publish("broken")
    ctx.wait_for("broken", ctx.ranks[1:])
    new = None
    while new is None:
        with contextlib.suppress(CommTimeoutError):  # on a busy machine, for lack of a majority
            new = _rebuild(old, timeout=min(ctx.size - 2.5, 5))
    ctx.runner.publish("rebuilt")
    ctx.wait_for("refused", [0])
    _works(ctx, new, ctx.ranks[1:], [*ctx.ranks[1:]])


@rule("rebuild.killed", ranks=2, kills=True)
def killed(ctx: Context) -> None:
    """When rank 0 is killed, the others go on in their order, and every call works."""
    Call(ctx, "all_reduce").run()
    ctx.step("barrier()")
    ctx.comm.barrier()
    ctx.runner.gather()
    if ctx.rank == 0:
        ctx.runner.die()
    ctx.expect_raises(PeerLostError, "barrier() without rank 0", ctx.comm.barrier)
    _works(ctx, _rebuild(ctx), ctx.ranks[1:], [*ctx.ranks[1:]])
