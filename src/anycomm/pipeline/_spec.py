"""What a receiver must know of a tensor, or of a container of them."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from anycomm._arrays import adapter_of, describe
from anycomm._arrays.adapters import SCALARS
from anycomm._containers.tree import Tree
from anycomm._core.results import array_as_scalar
from anycomm._dtypes import ALL_DTYPES
from anycomm._outline import Entry

_MAX_DIMENSIONS = 64  # NumPy's limit


@final
@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of a link's tensors, and whether its activations arrive requiring grad.

    `dtype` is a name such as `"bfloat16"`, or any framework's dtype.
    """

    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool

    def __init__(self, shape: Iterable[int], dtype: object, requires_grad: bool = False) -> None:
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            raise TypeError(f"a shape is a sequence of integers; got {shape!r}") from None
        if len(sizes) > _MAX_DIMENSIONS or any(size < 0 for size in sizes):
            raise ValueError(
                f"a shape has at most {_MAX_DIMENSIONS} sizes, none of them negative; got {sizes}"
            )
        name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).rpartition(".")[2]
        if name not in ALL_DTYPES:
            names = ", ".join(ALL_DTYPES)
            raise TypeError(f"dtype {dtype!r} is not supported; use one of {names}")
        if requires_grad and "float" not in name and "complex" not in name:
            raise ValueError(f"a tensor of {name} can't require a gradient")
        vars(self).update(shape=sizes, dtype=name, requires_grad=bool(requires_grad))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}{' requiring grad' * self.requires_grad}"


Specs = Any
"""A Spec, or a container with one for each array and a zero for each scalar."""


def _spec_of(tensor: Any) -> Spec:
    shape, dtype, _ = describe(tensor)
    # Paddle lets an integer tensor claim a gradient, which no other framework could follow.
    inexact = "float" in dtype or "complex" in dtype
    return Spec(shape, dtype, inexact and adapter_of(tensor).requires_grad(tensor))


def specs_of(x: Any) -> Specs:
    tree = Tree(x, "x")
    if tree.structure.is_bare:
        return _spec_of(x)
    found = []
    for index, leaf in enumerate(tree.leaves):
        try:
            spec = _spec_of(leaf)
        except TypeError as error:
            path = tree.structure.paths[tree.structure.order.index(index)]
            raise TypeError(f"x{path}: {error}") from None
        is_scalar = isinstance(leaf, SCALARS)
        found.append(array_as_scalar(np.zeros((), spec.dtype), leaf) if is_scalar else spec)
    return tree.rebuild(found)


def outline_of(specs: Specs, with_grad: bool = False) -> list[Entry]:
    tree = Tree(specs, "x")
    leaves = (tree.leaves[index] for index in tree.structure.order)
    found = (leaf if isinstance(leaf, Spec) else _spec_of(leaf) for leaf in leaves)
    return tree.structure.outline(
        [str(spec) if with_grad else f"{spec.dtype}{list(spec.shape)}" for spec in found]
    )
