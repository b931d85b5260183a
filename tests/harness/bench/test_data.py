import numpy as np
import pytest

from anycomm._device import CPU
from anycomm._dtypes import DTYPES, reductions_of
from anycomm.harness.bench._data import Arrays, poisoned, tiles, tolerance
from anycomm.harness.operations import reduced

NUMPY = Arrays("numpy", CPU)
COUNT = 600_000  # several stretches of tiles, and part of one


@pytest.mark.parametrize("dtype", DTYPES)
def test_data_depends_on_rank_row_and_position(dtype):
    table = tiles(dtype, None, 3, 20_000)
    array = NUMPY.of(table[1, 2], 20_000)
    assert NUMPY.wrong(array, table[1, 2], 20_000) == 0
    assert NUMPY.wrong(array, poisoned(table[1, 2]), 20_000) == 20_000
    for other in (table[2, 2], table[1, 1], table[2, 1]):
        assert NUMPY.wrong(array, other, 20_000) > 5000
    assert NUMPY.wrong(np.roll(array, 4096), table[1, 2], 20_000) > 5000


@pytest.mark.parametrize("place", [0, 8191, 64 * 8191, COUNT - 1])
def test_one_wrong_element_is_found_anywhere(place):
    tile = tiles("float32", None, 2, COUNT)[0]
    array = NUMPY.of(tile, COUNT)
    array[1, place] += 1
    assert NUMPY.wrong(array, tile, COUNT) == 1


@pytest.mark.parametrize("ranks", [2, 5, 64])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "float32"])
def test_rounding_at_every_step_passes_and_a_missing_rank_does_not(dtype, ranks):
    for reduction in reductions_of(dtype):
        inputs = list(tiles(dtype, reduction, ranks, 8000)[:, 0])
        wanted, allowed = reduced(inputs, reduction), tolerance(dtype, reduction, ranks)
        stepwise = inputs[0]
        for one in inputs[1:]:
            stepwise = reduced([stepwise, one], reduction.replace("avg", "sum"))
        stepwise = (stepwise / ranks).astype(wanted.dtype) if reduction == "avg" else stepwise
        assert NUMPY.wrong(stepwise, wanted, 8000, allowed) == 0, reduction
        if (reduction, ranks) != ("avg", 64):  # one in 64 is within a short float's rounding
            assert NUMPY.wrong(reduced(inputs[1:], reduction), wanted, 8000, allowed), reduction
