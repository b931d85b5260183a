"""Which stages talk to which, and what they have declared. Checked once, among all of them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anycomm._containers.tree import Tree
from anycomm._errors import MismatchError
from anycomm._outline import Entry, first_difference
from anycomm.pipeline._spec import Spec, Specs, outline_of


class Links(NamedTuple):
    """One stage's peers, and the specs that it declares for its inputs and outputs."""

    peers: frozenset[int]
    inputs: dict[int, Specs]
    outputs: dict[int, Specs]


def checked_rank(size: int, value: int, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a rank; got {value!r}")
    if not 0 <= value < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}; got {value}")
    return operator.index(value)


def _declared(size: int, specs: Mapping[int, Specs] | None, name: str) -> dict[int, Specs]:
    specs = {} if specs is None else specs
    if not isinstance(specs, Mapping) or not all(
        isinstance(leaf, Spec) for each in specs.values() for leaf in Tree(each, name).leaves
    ):
        raise TypeError(
            f"{name} maps ranks to Specs, as in {{1: Spec((8, 512), 'float32')}}, "
            "or to containers of them"
        )
    return {checked_rank(size, peer, f"a key of {name}"): spec for peer, spec in specs.items()}


def links_of(
    rank: int,
    size: int,
    peers: Iterable[int] | None,
    inputs: Mapping[int, Specs] | None,
    outputs: Mapping[int, Specs] | None,
) -> Links:
    named = (
        range(size) if peers is None else [checked_rank(size, p, "each of peers") for p in peers]
    )
    links = Links(
        frozenset([*named, rank]),
        _declared(size, inputs, "inputs"),
        _declared(size, outputs, "outputs"),
    )
    if non_peers := sorted({*links.inputs, *links.outputs} - links.peers):
        raise ValueError(f"a shape is declared for rank {non_peers[0]}; add it to peers")
    return links


def _outline(specs: Specs | None) -> list[Entry]:
    return [("", "", "nothing")] if specs is None else outline_of(specs, with_grad=True)


def check_agreement(stages: Sequence[Links]) -> None:
    for src, sender in enumerate(stages):
        for dst in sorted(sender.peers):
            if src not in stages[dst].peers:
                raise MismatchError(
                    f"rank {src} has rank {dst} among its peers, but not the reverse; "
                    "each stage's `peers` must name those that name it",
                    (src, dst),
                )
            ends = sender.outputs.get(dst), stages[dst].inputs.get(src)
            if ends != (None, None) and (found := first_difference(*map(_outline, ends))):
                path, sent, expected = found
                raise MismatchError(
                    f"rank {src} declares {sent} as its output{path} to rank {dst}, which "
                    f"declares {expected} as that input; "
                    "declare the same Spec at both ends, or at neither",
                    {src, dst},
                )
