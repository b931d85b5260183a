"""Collectives whose data goes straight between pairs of ranks, once the ranks have been checked."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anycomm_torch._distributed.errors import SizeMismatch
from anycomm_torch._distributed.tensors import Plan, source

if TYPE_CHECKING:
    from anycomm_torch._distributed.calls import Calls

Steps = Generator[object, None, SizeMismatch | None]

_ROW_BYTES, _HEADER_BYTES = 256, 16
"""A rank first gives each peer a row: the lengths that it sends and expects, and data that fits."""


def _name(array: Any) -> str:
    return str(array.dtype.type.__name__)


def exchange(
    group: "Calls", name: str, sends: Sequence[Any], recvs: Sequence[Any], copies: list[Any]
) -> Plan:
    """`sends[i]` goes to rank i, and `recvs[i]` comes from it."""
    rows = np.zeros((2, group.size, _ROW_BYTES), np.uint8)
    told, heard = rows[0], rows[1]
    lengths, data = told.view(np.int64), told[:, _HEADER_BYTES:].view(sends[0].dtype)
    room = data.shape[1]
    for peer, part in enumerate(sends):
        lengths[peer, 0], lengths[peer, 1] = len(part), len(recvs[peer])
        if len(part) <= room:
            data[peer, : len(part)] = part
    plan = Plan("all_to_all", told, heard, copies)
    plan.label = f"{name}({_name(sends[0])}[...])"
    plan.steps.append(_finish_exchange(group, heard, sends, recvs, group.embedded.here(plan.label)))
    return plan


def _finish_exchange(
    group: "Calls", heard: Any, sends: Sequence[Any], recvs: Sequence[Any], origin: Any
) -> Steps:
    data, rank = heard[:, _HEADER_BYTES:].view(sends[0].dtype), group.rank
    room = data.shape[1]
    outgoing, incoming, wrong = {}, {}, []
    for peer, (sent, expected) in enumerate(heard.view(np.int64)[:, :2].tolist()):
        if sent != len(recvs[peer]):
            wrong.append((peer, rank, sent, len(recvs[peer])))
        elif sent > room:
            incoming[peer] = [recvs[peer]]
        else:
            recvs[peer][...] = data[peer, :sent]
        if expected != len(sends[peer]):
            wrong.append((rank, peer, len(sends[peer]), expected))
        elif expected > room:
            outgoing[peer] = [sends[peer]]
    if outgoing or incoming:
        yield from _transfer(group, outgoing, incoming)
    if not wrong:
        return None
    sender, receiver, sent, expected = wrong[0]
    return SizeMismatch(
        f"rank {sender} sent {sent} elements to rank {receiver}, whose output has a place for "
        f"{expected}\n  seen by rank {rank} in {origin.describe(range(group.size))}",
        {sender, receiver},
    )


def _transfer(group: "Calls", sends: dict[int, list[Any]], recvs: dict[int, list[Any]]) -> Steps:
    yield from group.embedded.pairwise(sends, recvs)
    for part, place in zip(sends.get(group.rank, ()), recvs.get(group.rank, ()), strict=False):
        place[...] = part
    return None


def with_root(
    group: "Calls", name: str, own: Any, rows: Sequence[Any], copies: list[Any], root: int
) -> Plan:
    """A gather of `own` into the root's `rows`, or a scatter the other way."""
    nothing = np.empty(0, np.uint8)
    plan = Plan("broadcast", nothing, None, copies, root)  # only for its check
    plan.label = f"{name}({_name(own)}[{len(own)}], root={root})"
    ends = {root: [own]}, {peer: [row] for peer, row in enumerate(rows)}
    plan.steps.append(_transfer(group, *(ends if name == "gather" else reversed(ends))))
    return plan


def sparse_sum(group: "Calls", tensors: Sequence[Any]) -> Plan:
    """Every rank gathers all the entries, and adds them up."""
    first, *others = (tensor.detach() for tensor in tensors)
    mine = sum(others, first).coalesce().cpu()
    counts = np.empty(group.size, np.int64)
    plan = Plan("all_gather", np.array([mine._nnz()], np.int64), counts, [])
    dtype = str(mine.dtype).removeprefix("torch.")
    plan.label = f"all_reduce(sparse {dtype}{list(mine.shape)}, sparse_dim={mine.sparse_dim()})"
    plan.steps.append(_finish_sparse_sum(group, mine, counts, tensors))
    return plan


def _finish_sparse_sum(group: "Calls", mine: Any, counts: Any, tensors: Sequence[Any]) -> Steps:
    sizes = counts.tolist()
    indices = mine.indices().new_empty((sum(sizes), mine.sparse_dim()))
    values = mine.values().new_empty((sum(sizes), *mine.values().shape[1:]))
    places = zip(indices.split(sizes), values.split(sizes), strict=True)
    recvs = {peer: [source(part) for part in parts] for peer, parts in enumerate(places)}
    own = [source(mine.indices().t()), source(mine.values())]
    yield from _transfer(group, dict.fromkeys(recvs, own), recvs)
    total = torch.sparse_coo_tensor(indices.t(), values, mine.shape, check_invariants=False)
    total = total.coalesce()
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total)
    return None
