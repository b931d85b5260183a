import numpy as np
import pytest

from anycomm.harness.bench._links import clock_offsets, late_ranks, slow_links

ONE_HOST = ["a"] * 4


def noisy(times):
    return times * np.random.default_rng(0).lognormal(sigma=0.2, size=(30, *np.shape(times)))


def test_a_one_way_delay_is_not_shared_out_between_unsynchronised_hosts():
    true, ahead = np.full((4, 4), 20.0), np.array([0, 5e6, -3e9, 700])
    true[1, 2] = 5000
    apparent = true + ahead - ahead[:, None]
    assert clock_offsets(apparent, list("abcd")) == pytest.approx(ahead)


def test_ranks_on_one_clock_need_no_guess():
    assert clock_offsets(np.array([[0, 5000], [20, 0.0]]), ["a", "a"]).tolist() == [0, 0]


def test_noise_names_nothing():
    assert slow_links(noisy(np.full((4, 4), 100.0)), ONE_HOST) == ([], [])
    assert late_ranks(noisy(np.full(4, 100.0)))[1] == []


def test_a_few_samples_name_nothing():
    times = noisy(np.array([[0, 900], [100, 0.0]]))
    assert slow_links(times[:6], ["a", "a"]) == ([(0, 1)], [])
    assert slow_links(times[:5], ["a", "a"]) == ([], [])


def test_a_network_is_compared_with_the_network():
    hosts = np.array(list("aabb"))
    times = np.where(hosts == hosts[:, None], 10.0, 200.0)
    assert slow_links(noisy(times), hosts) == ([], [])
    times[3, 0] = 900
    assert slow_links(noisy(times), hosts) == ([(3, 0)], [])


@pytest.mark.parametrize("size", [3, 4, 8])
def test_a_rank_that_is_slow_to_all_is_not_a_set_of_slow_links(size):
    times = np.full((size, size), 100.0)
    times[2], times[:, 2] = 900, 900
    assert slow_links(noisy(times), ["a"] * size) == ([], [2])
