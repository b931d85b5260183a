"""One call on a container under test. Each leaf is checked as a call of its own would be."""

import random
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anycomm.harness.conformance._calls import Call
from anycomm.harness.conformance._context import Context
from anycomm.harness.operations import OPERATIONS, Shape, Where

NESTED = ("broadcast", "all_reduce", "reduce", "all_gather", "gather", "sendrecv")


class Pair(NamedTuple):
    first: Any
    second: Any


class Scalar:
    """A leaf that is a Python or NumPy float."""

    def __init__(self, ctx: Context, name: str, kind: type, where: Where) -> None:
        self._ctx, self._kind, self._name = ctx, kind, name
        inputs = [np.array(kind(rank % 3 + 0.5)) for rank in ctx.ranks]
        self._expected = OPERATIONS[name].expected(inputs, where)
        self.x = kind(inputs[ctx.rank])
        stacked = OPERATIONS[name].stacked_output
        self.out = np.zeros(ctx.size, inputs[0].dtype) if stacked else kind(0)

    def __str__(self) -> str:
        return f"{self._name}({self._kind.__name__}[])"

    def verify(self, result: Any) -> None:
        ctx, expected = self._ctx, self._expected
        result = result[0] if self._name == "sendrecv" else result
        if expected is not None:
            kind = np.ndarray if expected.ndim else self._kind
            ctx.expect(type(result) is kind, f"a {self._kind} came back as a {type(result)}")
            right = np.shape(result) == expected.shape and np.allclose(result, expected)
            ctx.expect(right, f"a scalar's result is {result}, expected {expected}")


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        kind: Any = type(nest)
        return kind({key: mapped(function, item) for key, item in nest.items()})
    if isinstance(nest, list | tuple):
        items = [mapped(function, item) for item in nest]
        return Pair(*items) if isinstance(nest, Pair) else type(nest)(items)
    return None if nest is None else function(nest)


class NestedCall:
    """`array` and `scalar` make leaves, in the same order on every rank. `out` is as in `Call`."""

    def __init__(
        self, ctx: Context, name: str, reduction: str = "sum", root: int = 0, out: str = "given"
    ) -> None:
        self._ctx, self._op = ctx, OPERATIONS[name]
        self._where = Where(ctx.rank, ctx.size, reduction, root)
        self._out = "given" if name == "sendrecv" else "none" if self._op.in_place else out
        self._has_result = not self._op.root_output or ctx.rank == root
        self._nest: Any = None
        self._work: Any = None

    def array(
        self,
        block: Shape = (5, 3),
        dtype: str = "float32",
        layout: str = "contiguous",
        ctx: Context | None = None,
    ) -> Call:
        """`ctx` is for a leaf of another framework."""
        name, where = self._op.name, self._where
        return Call(
            ctx or self._ctx,
            name,
            block,
            dtype,
            where.reduction,
            root=where.root,
            out=self._out,
            layouts=(layout, layout),
        )

    def scalar(self, kind: type = float) -> Scalar:
        return Scalar(self._ctx, self._op.name, kind, self._where)

    def __str__(self) -> str:
        shown = mapped(lambda leaf: str(leaf).partition("(")[2].partition("]")[0] + "]", self._nest)
        return f"{self._op.name}({shown!s:.300}, out=<{self._out}>, root={self._where.root})"

    def _call(self, nest: Any, **options: Any) -> Any:
        self._nest, given = nest, self._out == "given" and self._has_result
        self._ctx.step(f"{'async ' * bool(options)}{self}")
        x, out = mapped(lambda leaf: leaf.x, nest), mapped(lambda leaf: leaf.out, nest)
        return self._op.call(self._ctx.comm, x, out if given else None, self._where, **options)

    def run(self, nest: Any) -> None:
        self._verify(self._call(nest))

    def start(self, nest: Any) -> "NestedCall":
        self._work = self._call(nest, async_op=True)
        return self

    def finish(self) -> None:
        self._ctx.step(f"wait() for {self}")
        self._verify(self._work.wait())

    def _verify(self, result: Any) -> None:
        if self._has_result:
            self._compare(self._nest, result[0] if self._op.name == "sendrecv" else result)
        else:
            self._ctx.expect(result is None, "a rank other than the root got a result")
            mapped(lambda leaf: leaf.verify(None), self._nest)

    def _compare(self, nest: Any, result: Any) -> None:
        if isinstance(nest, Call | Scalar):
            nest.verify([result] if self._op.name == "sendrecv" else result)
            return
        problem = f"a {type(nest).__name__} came back as a {type(result).__name__}"
        if not self._ctx.expect(type(result) is type(nest), problem) or nest is None:
            return
        keys = list(nest) if isinstance(nest, Mapping) else list(range(len(nest)))
        found = list(result) if isinstance(nest, Mapping) else list(range(len(result)))
        if self._ctx.expect(found == keys, f"the keys {keys} came back as {found}"):
            for key in keys:
                self._compare(nest[key], result[key])


def random_nest(
    shared: random.Random, own: random.Random, leaf: Callable[[], Any], depth: int = 0
) -> Any:
    """`shared` is the same on all ranks. `own` draws what they needn't agree on."""
    choice = shared.random()
    if depth and (choice < 0.25 * depth + 0.2 or depth == 4):
        return None if shared.random() < 0.1 else leaf()
    items = [random_nest(shared, own, leaf, depth + 1) for _ in range(shared.randint(0, 5))]
    if shared.random() < 0.5:
        return (
            Pair(*items)
            if len(items) == 2 and own.random() < 0.5
            else own.choice((list, tuple))(items)
        )
    pairs = list(
        zip(shared.sample(["a", "b", "é", "", 0, -1, -2, (1, "a")], len(items)), items, strict=True)
    )
    own.shuffle(pairs)
    return own.choice((dict, OrderedDict))(pairs)
