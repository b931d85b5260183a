"""One call of a fixed-shape operation, from its data to the verdict on its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anycomm._dtypes import ITEMSIZE
from anycomm.harness.conformance import _data
from anycomm.harness.conformance._guarded import Guarded
from anycomm.harness.conformance._trial import Trial
from anycomm.harness.operations import OPERATIONS, Array, Shape, Where

REDUCING = tuple(name for name, operation in OPERATIONS.items() if operation.reduces)
MOVING = tuple(name for name in OPERATIONS if name not in REDUCING)


class Call:
    """`out` is "given", "flat" (the concatenated shape), "none" (left out) or "alias"."""

    def __init__(
        self,
        t: Trial,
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
        self.t, self.where = t, Where(t.rank, t.size, reduction, root)
        shape, draw = op.input_shape(block, t.size), t.source()
        inputs = [
            data(rank, shape)
            if data
            else draw(rank, shape, dtype, reduction if op.reduces else None)
            for rank in t.ranks
        ]
        self.expected = op.expected(inputs, self.where)
        self.tolerance = None
        if op.reduces and data is None:
            terms = [x[t.rank, ...] for x in inputs] if op.stacked_input else inputs
            self.tolerance = _data.bound(terms, reduction)
        self._source: Guarded | None = t.guarded(inputs[t.rank], layouts[0])
        self._target: Guarded | None = None
        self._after = self.expected  # what the whole of `_target` must hold in the end
        self.x, self.out = self._source.array, None
        self.result: Any = None
        self.work: Any = None
        words = [str(self._source), *[repr(reduction)] * op.reduces, *[f"root={root}"] * op.rooted]
        if self.expected is not None:
            self._place_result(out, dtype, layouts[1], inputs[t.rank])
        if self.out is not None:
            words.append(f"out=<{out}>" if out != "given" else f"out={self._target}")
        traits = [t.framework, *(sorted(set(layouts) - {"contiguous"}))]
        self._text = f"{name}({', '.join(words)}) on {' '.join(traits)} arrays"

    def _place_result(self, form: str, dtype: str, layout: str, mine: Array) -> None:
        t, op, expected = self.t, self.op, self.expected
        assert expected is not None
        same_shape = op.reduces and not op.stacked_input
        if op.in_place or (same_shape and form in ("none", "alias")):
            self._source, self._target = None, self._source
            self.out = self.x if form == "alias" else None
        elif form == "alias" and op.stacked_input:  # reduce_scatter into its own row
            self._source, self._target = None, self._source
            self.out = self.x[t.rank]
            self._after = mine.copy()
            self._after[t.rank] = expected
        elif form == "alias":  # all_gather from its own row
            content = t.blank(expected.shape, dtype).content
            content[t.rank] = mine
            self._source, self._target = None, t.guarded(content, layout)
            self.out = self._target.array
            self.x = self.out[t.rank]
        elif form != "none" or op.name in ("scatter", "sendrecv"):
            if form == "flat":
                self._after = expected.reshape(-1, *expected.shape[2:])
            assert self._after is not None
            self._target = t.blank(self._after.shape, dtype, layout)
            self.out = self._target.array

    def __str__(self) -> str:
        return self._text

    def start(self) -> "Call":
        self.t.doing(f"async {self._text}")
        self.work = self.op.call(self.t.comm, self.x, self.out, self.where, async_op=True)
        return self

    def finish(self) -> None:
        self.t.doing(f"wait() for {self._text}")
        self.verify(self.work.wait())

    def run(self, **options: Any) -> "Call":
        self.t.doing(self._text)
        self.verify(self.op.call(self.t.comm, self.x, self.out, self.where, **options))
        return self

    def verify(self, result: Any) -> None:
        t = self.t
        if self.op.name == "sendrecv":
            if not t.require(
                isinstance(result, Sequence) and len(result) == 1, "no list came back"
            ):
                return
            result = result[0]
        self.result = result
        if self.expected is None:
            t.require(result is None, "a rank other than the root got a result")
        elif self._target is None:
            t.matches(result, self.expected, tolerance=self.tolerance)
        else:
            t.holds(self._target, "the result", self._after, self.tolerance)
            given = self.x if self.out is None else self.out
            t.require(result is given, "it didn't return the array that it filled")
        if self._source is not None:
            t.holds(self._source, "the input")


def block_of(t: Trial, name: str, nbytes: int, dtype: str) -> Shape:
    """The block that makes the call's largest buffer at least `nbytes`, and of an odd length."""
    return (-(-nbytes // (ITEMSIZE[dtype] * OPERATIONS[name].blocks(t.size))) | 1,)


def run_all(t: Trial, block: Shape = (5, 3), dtype: str = "float32", **options: Any) -> None:
    """Every fixed-shape operation once."""
    for index, name in enumerate(OPERATIONS):
        Call(t, name, block, dtype, root=index % t.size, **options).run()


@dataclass
class Message:
    """One transfer. On each rank `array` is the end that is there, if any."""

    t: Trial
    src: int
    dst: int
    shape: Shape = (7,)
    dtype: str = "uint8"
    layout: str = "contiguous"

    def __post_init__(self) -> None:
        t, draw = self.t, self.t.source()
        if t.rank in (self.src, self.dst):
            self.content = draw(self.src, self.shape, self.dtype)
        if t.rank == self.src:
            self.sent = t.guarded(self.content, self.layout)
        if t.rank == self.dst:
            self.received = t.blank(self.shape, self.dtype, self.layout)

    def __str__(self) -> str:
        return f"{_data.label(self.dtype, self.shape)} from rank {self.src} to rank {self.dst}"

    def verify(self) -> None:
        if self.t.rank == self.src:
            self.t.holds(self.sent, f"the input of {self}")
        if self.t.rank == self.dst:
            self.t.holds(self.received, f"the message {self}", self.content)

    def run(self) -> None:
        t = self.t
        if t.rank == self.src:
            t.doing(f"send({self})")
            t.comm.send(self.sent.array, self.dst)
        elif t.rank == self.dst:
            t.doing(f"recv({self})")
            got = t.comm.recv(self.received.array, self.src)
            t.require(got is self.received.array, "it didn't return the array that it filled")
        self.verify()

    def post(self) -> Any:
        """`isend` or `irecv`; None on other ranks."""
        t = self.t
        if t.rank not in (self.src, self.dst):
            return None
        t.doing(f"{'isend' if t.rank == self.src else 'irecv'}({self})")
        if t.rank == self.src:
            return t.comm.isend(self.sent.array, self.dst)
        return t.comm.irecv(self.received.array, self.src)

    def finish(self, work: Any) -> None:
        if work is not None:
            self.t.doing(f"wait() for {self}")
            got = work.wait()
            wanted = self.received.array if self.t.rank == self.dst else None
            self.t.require(got is wanted, "it didn't return what the blocking call would")
            self.verify()


def exchange(t: Trial, messages: Sequence[Message]) -> None:
    sends = [(m.sent.array, m.dst) for m in messages if m.src == t.rank]
    recvs = [(m.received.array, m.src) for m in messages if m.dst == t.rank]
    t.doing(f"exchange() of {len(sends)} sends and {len(recvs)} receives")
    got = t.comm.exchange(sends, recvs)
    same = len(got) == len(recvs) and all(a is b for a, (b, _) in zip(got, recvs, strict=True))
    t.require(same, "it didn't return the received arrays, in order")
    for message in messages:
        message.verify()
