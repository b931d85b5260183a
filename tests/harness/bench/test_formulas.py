"""The timing loop and the formulas, on a clock that only the timed call moves."""

import pytest

from anycomm.harness.bench import _timing
from anycomm.harness.bench._buffers import Point
from anycomm.harness.bench._rounds import Effort, summary
from anycomm.harness.bench._series import overlap, set_timing
from anycomm.harness.bench._task import Workload
from anycomm.harness.bench._timing import Call, Probe, fused, sample
from anycomm.harness.bench.catalog import CATALOG
from anycomm.harness.results import Pair, Result


@pytest.fixture
def sleep(monkeypatch):
    now = [0]
    monkeypatch.setattr(_timing, "clock", lambda: now[0])
    return lambda seconds: now.append(now.pop() + round(seconds * 1e9))


# Of 4e9 bytes on 4 ranks in a second: the bytes in a block, and busbw.
FORMULAS = {
    "all_reduce": (4e9, 6),
    **dict.fromkeys(["all_gather", "all_gather_v", "all_gather_object"], (1e9, 3)),
    **dict.fromkeys(["reduce_scatter", "all_to_all", "all_to_all_v"], (1e9, 3)),
    **dict.fromkeys(["gather", "scatter", "gather_object", "scatter_object"], (1e9, 3)),
    **dict.fromkeys(["broadcast", "broadcast_object", "reduce", "sendrecv"], (4e9, 4)),
    **dict.fromkeys(["pingpong", "pingpong_object", "bandwidth", "bibandwidth"], (4e9, 4)),
    **dict.fromkeys(["matrix", "pipeline"], (4e9, 4)),
}


@pytest.mark.parametrize("op", [op for op in CATALOG if op != "barrier"])
def test_4e9_bytes_on_4_ranks_in_a_second(op, sleep):
    point = Point.near(Workload(op, "float32"), 4, 4_000_000_000)
    result = Result(backend="any", op=op, ranks=4, bytes=point.nbytes)
    set_timing(result, summary([sample(Probe(lambda: sleep(1), before=lambda: sleep(7)), 3)]))
    assert (result.bytes, result.time_us, result.algbw) == (4e9, 1e6, 4)
    assert (point.elements * 4, result.busbw) == FORMULAS[op]


def test_a_pair_has_each_bandwidth_and_the_sum():
    pair = Pair(op="all_reduce", bytes=2_000_000_000)
    result = Result(backend="any", op="all_gather", ranks=4, bytes=4_000_000_000, pair=pair)
    set_timing(result, summary([[1e6]]))
    assert (pair.algbw, pair.busbw, pair.sum_algbw, pair.sum_busbw) == (2, 3, 6, 6)


@pytest.mark.parametrize(("both", "hidden"), [(14, 0), (12, 0.5), (10, 1), (20, 0), (9, 1)])
def test_overlap_is_the_share_of_the_shorter_that_was_hidden(both, hidden):
    assert overlap(4, 10, both) == overlap(10, 4, both) == hidden


def test_the_loop_overhead_is_taken_off_before_dividing(sleep):
    assert sample(Probe(lambda: sleep(1050e-9), units=2), 2, cost=50) == [0.5, 0.5]


def test_the_summary_keeps_samples_and_gives_tails():
    timing = summary([range(start, start + 10) for start in range(1, 91, 10)])
    assert timing.samples_us == list(range(1, 91))
    assert (timing.time_us, timing.p95_us, timing.p99_us) == (45.5, 85.55, 89.11)
    assert timing.ci_us == (15.5, 75.5)  # from the nine rounds, which drifted


def test_iterations_are_given_or_fitted():
    assert Effort(1, 4, iters=10).counts(5) == [3, 3, 2, 2]
    assert Effort(1, 4, iters=2).counts(5) == [1, 1]
    assert Effort(1, 4).counts(0.01) == [25] * 4
    assert Effort(1, 4).counts(60) == [1] * 4


def test_sizes_round_to_whole_blocks():
    sizes = [Point.near(Workload("all_gather", "float32"), 3, n).nbytes for n in (1, 12, 35, 36)]
    assert sizes == [12, 12, 24, 36]


def test_fused_calls_are_made_in_turn_with_their_arguments():
    items = []
    action = fused(Call(items.append, ("'x)",)), Call(sorted, (items,), {"reverse": True}))
    assert action() == (None, ["'x)"])
