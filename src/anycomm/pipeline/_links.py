"""Which stages talk to which, and what they have declared. Checked once, among all of them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anycomm._errors import MismatchError
from anycomm.pipeline._spec import Spec


class Links(NamedTuple):
    """One stage's peers, and the specs that it declares for its inputs and outputs."""

    peers: frozenset[int]
    inputs: dict[int, Spec]
    outputs: dict[int, Spec]


def checked_rank(size: int, value: int, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a rank; got {value!r}")
    if not 0 <= value < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}; got {value}")
    return operator.index(value)


def _declared(size: int, specs: Mapping[int, Spec] | None, name: str) -> dict[int, Spec]:
    specs = {} if specs is None else specs
    if not isinstance(specs, Mapping) or not all(isinstance(s, Spec) for s in specs.values()):
        raise TypeError(f"{name} maps ranks to Specs, as in {{1: Spec((8, 512), 'float32')}}")
    return {checked_rank(size, peer, f"a key of {name}"): spec for peer, spec in specs.items()}


def links_of(
    rank: int,
    size: int,
    peers: Iterable[int] | None,
    inputs: Mapping[int, Spec] | None,
    outputs: Mapping[int, Spec] | None,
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


def check_agreement(stages: Sequence[Links]) -> None:
    for src, sender in enumerate(stages):
        for dst in sorted(sender.peers):
            if src not in stages[dst].peers:
                raise MismatchError(
                    f"rank {src} has rank {dst} among its peers, but not the reverse; "
                    "each stage's `peers` must name those that name it",
                    (src, dst),
                )
            sent, expected = sender.outputs.get(dst), stages[dst].inputs.get(src)
            if sent != expected:
                raise MismatchError(
                    f"rank {src} declares {sent or 'nothing'} as its output to rank {dst}, which "
                    f"declares {expected or 'nothing'} as that input; "
                    "declare the same Spec at both ends, or at neither",
                    {src, dst},
                )
