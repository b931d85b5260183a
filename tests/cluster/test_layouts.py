"""Collectives on many layouts of ranks on hosts. One job takes them all, under made-up host names.

The ranks, MPI and the shared memory are real; test_two_level.py has real hosts.
"""

import hashlib
import itertools
import os

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _introspect
from anycomm._algorithms import hops, two_level
from anycomm._control import network
from anycomm._dtypes import numpy_dtype

TWO_LEVEL = ("barrier", "broadcast", "all_gather", "all_reduce", "reduce", "reduce_scatter")
# In a slot, in a body, in several packed segments, and in several that are handed out one by one.
COUNTS = (1, 300, 17_001, 40_003)


def init_on(layout, **settings):
    """Rank r is on the host that `layout[r]` names."""
    network.host_key = lambda: layout[ranks.my_rank()]
    hops.RADIX = 2  # so that a few ranks make a deep tree
    two_level.SEGMENT_BYTES, two_level.LEAST_SHARE_BYTES = 24 << 10, 0
    two_level.PACKED_ROW_BYTES, two_level.LEAST_SAVED_BYTES = 100 << 10, 0
    return anycomm.init("mpi", timeout=60, **settings)


def every_collective(comm, count, turn):
    """Gives the path of each. The root and the use of `out` change with `turn`."""
    rank, size, root = comm.rank, comm.size, turn % comm.size
    data = np.random.default_rng(turn).integers(-99, 99, (size, size, count), np.int32)
    rows, row, paths = data[rank], data[rank, 0], {}

    def check(op, result, expected):
        paths[op] = _introspect.last_path(comm)
        assert (result is None) == (expected is None), (op, count, turn)
        assert np.array_equal(result, expected), (op, count, turn)

    def at_root(value):
        return value if rank == root else None

    check("barrier", comm.barrier(), None)
    check("broadcast", comm.broadcast(row.copy(), root), data[root, 0])
    check("gather", comm.gather(row, root), at_root(data[:, 0]))
    check("scatter", comm.scatter(at_root(rows), root, out=row.copy()), data[root, rank])
    check("all_to_all", comm.all_to_all(rows), data[:, rank])
    if turn % 2:
        check("all_gather", comm.all_gather(row), data[:, 0])
        work = comm.all_reduce(row, out=np.empty_like(row), async_op=True)
        check("all_reduce", work.wait(), data[:, 0].sum(0))
        check("reduce", comm.reduce(row, "max", root, out=row.copy()), at_root(data[:, 0].max(0)))
        check("reduce_scatter", comm.reduce_scatter(rows), data[:, rank].sum(0))
    else:
        out = np.tile(row, (size, 1))
        check("all_gather", comm.all_gather(out[rank], out=out), data[:, 0])
        check("all_reduce", comm.all_reduce(row.copy(), "min"), data[:, 0].min(0))
        check("reduce", comm.reduce(row.copy(), "sum", root), at_root(data[:, 0].sum(0)))
        x = rows.copy()
        check("reduce_scatter", comm.reduce_scatter(x, out=x[rank]), data[:, rank].sum(0))
    return paths


def averages(comm, count):
    """Sums of these overflow in 16 bits. Gives a digest of results that depend on rounding."""
    digest = hashlib.sha256()
    for dtype in ("float16", "bfloat16", "float32", "complex128"):
        large = np.full((comm.size, count), 2.0**15, numpy_dtype(dtype))
        assert np.array_equal(comm.all_reduce(large[0].copy(), "avg"), large[0]), dtype
        assert np.array_equal(comm.reduce_scatter(large, "avg"), large[0]), dtype
        result = comm.reduce(large[0].copy(), "avg", comm.size - 1)
        assert result is None or np.array_equal(result, large[0]), dtype
        noise = np.random.default_rng(comm.rank).normal(size=count).astype(large.dtype)
        digest.update(comm.all_reduce(noise).tobytes())
    return digest.hexdigest()


def objects(comm):
    def of(rank):  # the first rank has no large array, and the last a long body
        arrays = [np.arange(9000 * (rank + at), dtype=np.int32) for at in range(rank % 3)]
        return {"arrays": arrays, "text": "x" * (400_000 if rank == comm.size - 1 else rank)}

    np.testing.assert_equal(comm.all_gather_object(of(comm.rank)), [*map(of, range(comm.size))])
    for root in (1, comm.size - 1):
        np.testing.assert_equal(comm.broadcast_object(of(comm.rank), root), of(root))
    gathered = comm.all_gather_v(np.arange(20_000 * comm.rank))
    np.testing.assert_equal(gathered, [np.arange(20_000 * rank) for rank in range(comm.size)])


def exercise(comm):
    turns = itertools.count(1)
    paths = [every_collective(comm, count, next(turns)) for count in COUNTS for _ in range(2)]
    objects(comm)
    return paths, [averages(comm, count) for count in (3, 30_001)]


def on_layouts(_, cases):
    seen = []
    for layout, switch, check in cases:
        os.environ["ANYCOMM_TWO_LEVEL"] = switch
        with init_on(layout, check=check) as comm:
            seen.append(exercise(comm))
    return seen


def hold(cases):
    first, *others = ranks.values(on_layouts, len(cases[0][0]), "mpi", cases, deadline=400)
    assert all(other == first for other in others)  # the same paths, and the same bits
    for (layout, switch, _), (paths, _) in zip(cases, first, strict=True):
        expected = switch == "1" and len(set(layout)) < len(layout)
        for op in TWO_LEVEL:
            assert (paths[-1][op] == "two-level") == expected, (layout, op)
        assert paths[-1]["all_to_all"] == "native"


def test_uneven_and_interleaved_hosts():
    layouts = ("aaaab", "abcab", "abcde")
    hold(
        [*((layout, "1", None) for layout in layouts), ("ababa", "0", None), ("abbab", "1", False)]
    )


def test_two_ranks():
    hold([("ab", "1", None)])


@pytest.mark.slow
@pytest.mark.parametrize("check", [None, False])
def test_more_hosts(check):
    layouts = ("aaaaaaaab", "abcdefghi", "abcdefgha", "abcdefabc", "aaabbbccc", "abbcccdee")
    hold([(layout, "1", check) for layout in layouts])


def children(_):
    with init_on("ababb") as comm:
        seen = []
        # Across hosts in another order, with a host to itself, with one rank a host, on one host.
        for colors in ([0, 0, 0, 0, 0], [0, 0, 1, 0, 1], [0, 1, 0, 1, 1]):
            with comm.split(colors[comm.rank], -comm.rank) as child:
                seen.append(every_collective(child, COUNTS[-1], 1)["all_reduce"])
                every_collective(child, 1, 2)
        return seen


def test_children_have_levels_of_their_own():
    wide, narrow = (["two-level", path, "native"] for path in ("two-level", "native"))
    assert ranks.values(children, 5, "mpi") == [wide, wide, narrow, wide, narrow]


def with_the_switch(values):
    os.environ["ANYCOMM_TWO_LEVEL"] = values[ranks.my_rank()]
    try:
        anycomm.init("shm")
    except (ValueError, anycomm.MismatchError) as error:
        return str(error)


def test_the_switch_is_checked():
    assert ranks.values(with_the_switch, 1, ["off"]) == ["ANYCOMM_TWO_LEVEL is 0 or 1; got 'off'"]
    for text in ranks.values(with_the_switch, 2, ["1", "0"]):
        assert "init differs" in text and text.count("ANYCOMM_TWO_LEVEL=0") == 1
