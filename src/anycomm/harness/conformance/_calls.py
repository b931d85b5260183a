"""One call or message under test: builds its arrays, makes it, and checks the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anycomm._dtypes import ITEMSIZE
from anycomm.harness.conformance import _data
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._guarded import GuardedArray
from anycomm.harness.operations import OPERATIONS, Array, Shape, Where

REDUCING = tuple(name for name, operation in OPERATIONS.items() if operation.reduces)
MOVING = tuple(name for name in OPERATIONS if name not in REDUCING)


class Call:
    """One call of a fixed-shape operation, with its inputs and its expected result.

    `out` says how the output is passed: "given", "flat" (in the concatenated shape), "none" (left
    out) or "alias" (sharing memory with the input).
    """

    def __init__(
        self,
        ctx: Context,
        name: str,
        block: Shape = (5, 3),
        dtype: str = "float32",
        reduction: str = "sum",
        *,
        root: int = 0,
        out: str = "given",
        layouts: tuple[str, str] = ("contiguous", "contiguous"),
        data: Callable[[int, Shape], Array] | None = None,
    ) -> None:
        op = self.op = OPERATIONS[name]
        self.ctx, self.where = ctx, Where(ctx.rank, ctx.size, reduction, root)
        shape, draw = op.input_shape(block, ctx.size), ctx.new_data()
        inputs = [
            data(rank, shape)
            if data
            else draw(rank, shape, dtype, reduction if op.reduces else None)
            for rank in ctx.ranks
        ]
        self.expected = op.expected(inputs, self.where)
        self.tolerance = None
        if op.reduces and data is None:
            terms = [x[ctx.rank, ...] for x in inputs] if op.stacked_input else inputs
            self.tolerance = _data.bound(terms, reduction)
        self._source: GuardedArray | None = ctx.guarded(inputs[ctx.rank], layouts[0])
        self._target: GuardedArray | None = None
        self._after = self.expected  # what the whole of `_target` must hold in the end
        self.x, self.out = self._source.array, None
        self.result: Any = None
        self.work: Any = None
        words = [str(self._source), *[repr(reduction)] * op.reduces, *[f"root={root}"] * op.rooted]
        if self.expected is not None:
            self._place_result(out, dtype, layouts[1], inputs[ctx.rank])
        if self.out is not None:
            words.append(f"out=<{out}>" if out != "given" else f"out={self._target}")
        traits = [ctx.framework, *(sorted(set(layouts) - {"contiguous"}))]
        self._text = f"{name}({', '.join(words)}) on {' '.join(traits)} arrays"

    def _place_result(self, form: str, dtype: str, layout: str, mine: Array) -> None:
        ctx, op, expected = self.ctx, self.op, self.expected
        assert expected is not None
        same_shape = op.reduces and not op.stacked_input
        if op.in_place or (same_shape and form in ("none", "alias")):
            self._source, self._target = None, self._source
            self.out = self.x if form == "alias" else None
        elif form == "alias" and op.stacked_input:  # reduce_scatter into its own row
            self._source, self._target = None, self._source
            self.out = self.x[ctx.rank]
            self._after = mine.copy()
            self._after[ctx.rank] = expected
        elif form == "alias":  # all_gather from its own row
            content = ctx.blank(expected.shape, dtype).content
            content[ctx.rank] = mine
            self._source, self._target = None, ctx.guarded(content, layout)
            self.out = self._target.array
            self.x = self.out[ctx.rank]
        elif form != "none" or op.name in ("scatter", "sendrecv"):
            if form == "flat":
                self._after = expected.reshape(-1, *expected.shape[2:])
            assert self._after is not None
            self._target = ctx.blank(self._after.shape, dtype, layout)
            self.out = self._target.array

    def __str__(self) -> str:
        return self._text

    def start(self) -> "Call":
        self.ctx.step(f"async {self._text}")
        self.work = self.op.call(self.ctx.comm, self.x, self.out, self.where, async_op=True)
        return self

    def finish(self) -> None:
        self.ctx.step(f"wait() for {self._text}")
        self.verify(self.work.wait())

    def run(self, **options: Any) -> "Call":
        self.ctx.step(self._text)
        self.verify(self.op.call(self.ctx.comm, self.x, self.out, self.where, **options))
        return self

    def verify(self, result: Any) -> None:
        ctx = self.ctx
        if self.op.name == "sendrecv":
            if not ctx.expect(
                isinstance(result, Sequence) and len(result) == 1, "no list came back"
            ):
                return
            result = result[0]
        self.result = result
        if self.expected is None:
            ctx.expect(result is None, "a rank other than the root got a result")
        elif self._target is None:
            ctx.expect_array(result, self.expected, tolerance=self.tolerance)
        else:
            assert self._after is not None
            ctx.expect_filled(result, self._target, self._after, tolerance=self.tolerance)
            given = self.x if self.out is None else self.out
            ctx.expect(
                result is given or ctx.immutable, "it didn't return the array that it filled"
            )
        if self._source is not None:
            ctx.expect_memory(self._source, "the input")


def block_of(ctx: Context, name: str, nbytes: int, dtype: str) -> Shape:
    """An odd-length block shape that makes the call's largest buffer at least `nbytes`."""
    return (-(-nbytes // (ITEMSIZE[dtype] * OPERATIONS[name].blocks(ctx.size))) | 1,)


def run_all(ctx: Context, block: Shape = (5, 3), dtype: str = "float32", **options: Any) -> None:
    """Run and check every fixed-shape operation once."""
    for index, name in enumerate(OPERATIONS):
        Call(ctx, name, block, dtype, root=index % ctx.size, **options).run()


@dataclass
class Message:
    """One point-to-point transfer. Rank `src` has the array `sent`, and rank `dst` `received`."""

    ctx: Context
    src: int
    dst: int
    shape: Shape = (7,)
    dtype: str = "uint8"
    layout: str = "contiguous"

    def __post_init__(self) -> None:
        ctx, draw = self.ctx, self.ctx.new_data()
        if ctx.rank in (self.src, self.dst):
            self.content = draw(self.src, self.shape, self.dtype)
        if ctx.rank == self.src:
            self.sent = ctx.guarded(self.content, self.layout)
        if ctx.rank == self.dst:
            self.received = ctx.blank(self.shape, self.dtype, self.layout)

    def __str__(self) -> str:
        return f"{_data.label(self.dtype, self.shape)} from rank {self.src} to rank {self.dst}"

    def verify(self, result: Any = None) -> None:
        if self.ctx.rank == self.src:
            self.ctx.expect_memory(self.sent, f"the input of {self}")
        if self.ctx.rank == self.dst:
            self.ctx.expect_filled(result, self.received, self.content, f"the message {self}")

    def run(self) -> None:
        ctx, got = self.ctx, None
        if ctx.rank == self.src:
            ctx.step(f"send({self})")
            ctx.comm.send(self.sent.array, self.dst)
        elif ctx.rank == self.dst:
            ctx.step(f"recv({self})")
            got = ctx.comm.recv(self.received.array, self.src)
            returned = got is self.received.array or ctx.immutable
            ctx.expect(returned, "it didn't return the array that it filled")
        self.verify(got)

    def post(self) -> Any:
        """Call `isend` or `irecv` and return its `Work`; None on the other ranks."""
        ctx = self.ctx
        if ctx.rank not in (self.src, self.dst):
            return None
        ctx.step(f"{'isend' if ctx.rank == self.src else 'irecv'}({self})")
        if ctx.rank == self.src:
            return ctx.comm.isend(self.sent.array, self.dst)
        return ctx.comm.irecv(self.received.array, self.src)

    def finish(self, work: Any) -> None:
        if work is not None:
            self.ctx.step(f"wait() for {self}")
            got = work.wait()
            wanted = self.received.array if self.ctx.rank == self.dst else None
            self.ctx.expect(got is wanted, "it didn't return what the blocking call would")
            self.verify()


def exchange(ctx: Context, messages: Sequence[Message]) -> None:
    sends = [(m.sent.array, m.dst) for m in messages if m.src == ctx.rank]
    recvs = [(m.received.array, m.src) for m in messages if m.dst == ctx.rank]
    ctx.step(f"exchange() of {len(sends)} sends and {len(recvs)} receives")
    got = ctx.comm.exchange(sends, recvs)
    same = len(got) == len(recvs) and all(a is b for a, (b, _) in zip(got, recvs, strict=True))
    ctx.expect(same, "it didn't return the received arrays, in order")
    for message in messages:
        message.verify()
