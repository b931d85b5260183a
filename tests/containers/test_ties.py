"""Ties and overlaps among views of one buffer, against NumPy's own answer."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anycomm

SLICES = st.builds(
    lambda start, count, step: slice(start, start + count * step, step),
    st.integers(0, 150),
    st.integers(0, 3),
    st.integers(1, 3),
)
# Past 32 leaves another sort is used.
PADDING = st.sampled_from([0, 40])


@pytest.fixture(scope="module")
def comm():
    with anycomm.init("shm") as comm:
        yield comm


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(SLICES, min_size=1, max_size=6), st.lists(st.integers(0, 5), max_size=3), PADDING)
def test_a_destination_is_refused_exactly_if_it_overlaps_another_in_part(
    comm, cuts, again, padding
):
    memory = np.zeros(160)
    cuts += [cuts[index % len(cuts)] for index in again]
    places = [tuple(np.arange(160)[cut]) for cut in cuts]
    x = [*(memory[cut] for cut in cuts), *(np.zeros(1) for _ in range(padding))]
    if any(a != b and set(a) & set(b) for a, b in itertools.combinations(places, 2)):
        with pytest.raises(ValueError, match="overlap in memory"):
            comm.all_reduce(x)
    else:
        assert comm.all_reduce(x) is x
    assert len(comm.all_gather(x)) == len(x)
