from anycomm.harness.report import read
from anycomm.harness.report._format import TIMES
from anycomm.harness.report._series import curves, group_curves
from anycomm.harness.report._winners import size_ranges
from harness.report.samples import ALL_REDUCE, OSU_BW, bench_file, result, saved


def outcomes(*paths):
    groups = group_curves(curves(read(paths).runs))
    return [[str(s).replace(TIMES, "x") for s in size_ranges(group)] for group in groups]


def test_a_crossover_with_a_tie_between(tmp_path):
    times = {8: (1, 4), 64: (2, 4), 512: (10, 10.5), 4096: (90, 30)}
    results = [
        result(backend, size, time, spread=0.1)
        for size, pair in times.items()
        for backend, time in zip(("shm", "mpi"), pair, strict=True)
    ]
    assert outcomes(bench_file(tmp_path, "a.json", *results)) == [
        [
            "8 B to 64 B: shm (2.0 to 4.0x as fast)",
            "512 B: shm = mpi (tie)",
            "4 KiB: mpi (3.0x as fast)",
        ]
    ]


def test_rounds_of_one_run_are_paired_so_drift_cancels(tmp_path):
    drift = [10, 40, 11, 38, 12, 41, 10, 39]
    fast = result("a", time=25, rounds_us=drift)
    slow = result("b", time=30, rounds_us=[1.2 * time for time in drift])
    assert outcomes(bench_file(tmp_path, "ab.json", fast, slow)) == [["1 KiB: a (1.2x as fast)"]]
    apart = bench_file(tmp_path, "a.json", fast), bench_file(tmp_path, "b.json", slow)
    assert outcomes(*apart) == [["1 KiB: a = b (tie)"]]


def test_wrong_data_wins_nothing(tmp_path):
    results = result("liar", time=1, wrong=3), result("a", time=10), result("b", time=20)
    assert outcomes(bench_file(tmp_path, "a.json", *results)) == [["1 KiB: a (2.0x as fast)"]]


def test_different_work_is_no_contest(tmp_path):
    results = (
        result("a"),
        result("b", ranks=8),
        result("c", dtype="int8"),
        result("d", mode="async"),
    )
    assert outcomes(bench_file(tmp_path, "a.json", *results)) == [
        [f"1 KiB: {name} (no rival)"] for name in "abcd"
    ]


def test_logs_tie_within_five_percent_and_are_named_by_file(tmp_path):
    other = OSU_BW.replace("2048.00", "2100.00").replace("20971.52", "41943.04")
    assert outcomes(saved(tmp_path, OSU_BW, "a"), saved(tmp_path, other, "b")) == [
        ["1 B to 4 KiB: osu (a) = osu (b) (tie)", "1 MiB: osu (b) (2.0x as fast)"]
    ]


def test_a_log_joins_the_contest_that_fits_it(tmp_path):
    work = {"op": "all_reduce", "reduction": "sum", "device": "cuda"}
    ours = bench_file(tmp_path, "a.json", result("cupy-nccl", 2048, 40.96, **work))
    assert outcomes(saved(tmp_path, ALL_REDUCE), ours) == [
        ["2 KiB: nccl-tests (2.0x as fast)", "2 MiB to 1 GiB: nccl-tests (no rival)"],
        ["2 KiB to 1 GiB: nccl-tests (no rival)"],  # in place
    ]
