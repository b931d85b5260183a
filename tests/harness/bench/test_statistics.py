import numpy as np
import pytest

from anycomm.harness.statistics import (
    geometric_mean,
    median_interval,
    paired_ratio,
    percentile,
    unpaired_ratio,
)


def test_percentiles():
    assert [percentile(range(101), p) for p in (50, 95, 99)] == [50, 95, 99]
    assert geometric_mean([2, 8]) == pytest.approx(4)
    with pytest.raises(ValueError, match="at least one"):
        percentile([], 50)


@pytest.mark.parametrize(
    ("count", "interval"), [(5, None), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_is_the_sign_tests(count, interval):
    assert median_interval(range(1, count + 1)) == interval


def test_the_interval_covers_the_median_of_skewed_data():
    draws = np.random.default_rng(0).lognormal(size=(2000, 15))
    covered = [low <= 1 <= high for low, high in map(median_interval, draws.tolist())]
    assert 0.95 <= np.mean(covered) < 0.99


def test_pairing_sees_through_drift():
    machine = np.array([1, 4, 1, 1, 4, 4, 1, 4, 1, 4.0])
    paired = paired_ratio(machine * 1.1, machine)
    assert (paired.value, paired.tie) == (pytest.approx(1.1), False)
    assert unpaired_ratio(machine * 1.1, machine).tie


def test_a_series_ties_with_its_like():
    draws = np.random.default_rng(0).lognormal(sigma=0.2, size=(500, 2, 9))
    assert np.mean([paired_ratio(a, b).tie for a, b in draws]) >= 0.95
    assert np.mean([paired_ratio(2 * a, b).tie for a, b in draws]) < 0.1


def test_too_little_evidence_or_too_small_a_difference_is_a_tie():
    assert paired_ratio([9.0] * 5, [1.0] * 5).tie
    assert paired_ratio([1.01] * 50, [1.0] * 50).tie
    assert not unpaired_ratio([9.0] * 6, [1.0] * 6).tie
