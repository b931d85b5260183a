from dataclasses import replace

import pytest

from anycomm.harness.report import compare, write_report
from anycomm.harness.results import Baseline
from harness.report.samples import ALL_REDUCE, OSU_BW, bench_file, check_file, result, saved


def compared(folder, olds, news, **options):
    return compare(bench_file(folder, "old", *olds), bench_file(folder, "new", *news), **options)


@pytest.mark.parametrize(
    ("time", "spread", "threshold", "verdict"),
    [
        (13, 0.01, 10, "slower"),
        (13, 0.5, 10, "noise"),
        (13, 0.01, 50, "same"),
        (10.5, 0.01, 10, "same"),
        (10.5, 0.01, 2, "slower"),
        (11, 0, 10, "same"),
        (10, 0.01, 0, "same"),
        (5, 0.01, 10, "faster"),
    ],
)
def test_a_regression_is_past_both_threshold_and_noise(tmp_path, time, spread, threshold, verdict):
    old, new = result(time=10, spread=spread), result(time=time, spread=spread)
    found = compared(tmp_path, [old], [new], threshold=threshold)
    assert [change.verdict for change in found.changes] == [verdict]
    assert found.passed == (verdict != "slower")
    assert found.warnings == found.missing == []


@pytest.mark.parametrize(("samples", "passed"), [([9, 15, 20], True), ([14, 15, 20], False)])
def test_a_few_samples_are_judged_by_their_range(tmp_path, samples, passed):
    old, new = result(time=10, samples_us=[8, 10, 12]), result(time=15, samples_us=samples)
    assert compared(tmp_path, [old], [new]).passed == passed


def test_each_series_meets_its_own(tmp_path):
    olds = [result("a", time=10), result("b", time=99), result("a", time=99, array="torch")]
    found = compared(tmp_path, olds, olds[::-1])
    assert [change.ratio for change in found.changes] == [1, 1, 1]


def test_a_change_of_path_is_pointed_out(tmp_path):
    found = compared(tmp_path, [result(path="native")], [result(path="two-level")])
    assert found.warnings == ["in 1 measurement the path changed from native to two-level"]
    assert not compared(tmp_path, [result(path=None)], [result(path="two-level")]).warnings


def test_wrong_data_fails_however_fast(tmp_path):
    found = compared(tmp_path, [result()], [result(time=1, wrong=2)])
    assert (found.passed, found.changes) == (False, [])
    assert found.wrong == ["new: shm all_gather gave wrong data in 1 measurement"]


def test_wrong_data_from_the_bare_library_fails_too(tmp_path):
    found = compared(tmp_path, [result()], [result(baseline=Baseline(time_us=9, wrong=1))])
    assert not found.passed and "bare library" in found.wrong[0]


def test_wrong_data_sets_no_standard(tmp_path):
    good = result(size=8)
    found = compared(tmp_path, [good, result(time=1, wrong=2)], [good, result()])
    assert (found.passed, len(found.changes)) == (True, 1)
    assert "gave wrong data" in found.warnings[0]


def test_what_the_new_run_lacks_is_listed(tmp_path):
    skipped = replace(result(size=64), time_us=None, skipped="out of memory")
    found = compared(tmp_path, [result(size=s) for s in (8, 64, 512)], [result(size=8), skipped])
    assert found.missing == ["shm all_gather, float32, 4 ranks at 2 sizes from 64 B to 512 B"]


@pytest.mark.parametrize("other", [{"backend": "mpi"}, {"ranks": 8}, {"size": 8}, {"op": "gather"}])
def test_nothing_in_common_is_an_error(tmp_path, other):
    with pytest.raises(ValueError, match=r"no measurement in common. The old has shm/numpy all_ga"):
        compared(tmp_path, [result()], [result(**other)])


def test_a_check_file_is_refused(tmp_path):
    checks = check_file(tmp_path, ("shm", "barrier", "passed", ""))
    with pytest.raises(ValueError, match=r"check\.json: it holds conformance checks"):
        compare(checks, checks)


def test_logs_are_judged_by_the_threshold_and_say_so(tmp_path):
    slower = saved(tmp_path, OSU_BW.replace("20971.52", "10485.76"), "new")
    found = compare(saved(tmp_path, OSU_BW), slower)
    assert [(change.new.bytes, change.ratio) for change in found.regressions] == [(2**20, 2)]
    assert "noise is unknown" in found.warnings[0]


def test_a_logs_last_digit_is_noise(tmp_path):
    log = "# OSU MPI Latency Test v7.4\n# Size  Latency (us)\n1  0.08\n"
    assert compare(saved(tmp_path, log), saved(tmp_path, log.replace("08", "09"), "new")).passed


def test_repeated_rows_are_samples(tmp_path):
    def log(name, *times):
        rows = (f"64 16 float sum -1 {t:.2f} 0.00 0.00 0 {t:.2f} 0.00 0.00 0\n" for t in times)
        return saved(tmp_path, "".join(rows), name)

    assert compare(log("a", 10, 20, 11), log("b", 14, 15, 16)).passed
    assert not compare(log("a", 10, 12, 11), log("b", 14, 15, 16)).passed


def test_a_log_against_its_own_json(tmp_path):
    log = saved(tmp_path, ALL_REDUCE + OSU_BW + ALL_REDUCE.replace("20.48", "99.00"))
    write_report(log, json=tmp_path / "a.json")
    assert [change.ratio for change in compare(log, tmp_path / "a.json").changes] == [1] * 15


def test_a_log_as_the_standard_for_our_own_run(tmp_path):
    ours = result("cupy-nccl", 2048, 30, op="all_reduce", reduction="sum", device="cuda")
    found = compare(saved(tmp_path, ALL_REDUCE), bench_file(tmp_path, "new", ours))
    assert [change.old.time_us for change in found.regressions] == [20.48]
