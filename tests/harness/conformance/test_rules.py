"""docs/conformance.md and the cases stay in step. Run this file to rewrite the page's table."""

from pathlib import Path

import numpy as np
import pytest

from anycomm._dtypes import DTYPES, numpy_dtype
from anycomm.harness.conformance import _catalog, _data
from anycomm.harness.operations import OPERATIONS, reduced

PAGE = Path(__file__).parents[3] / "docs" / "conformance.md"
HEADER = "| rule | variants | what must hold |\n| --- | --- | --- |\n"


def table():
    names = {DTYPES: "each dtype", tuple(OPERATIONS): "each fixed-shape call"}
    rows = []
    for rule in _catalog.rules():
        variants = names.get(rule.variants, ", ".join(rule.variants))
        variants = "each framework" if rule.per_framework else variants
        rows.append(f"| `{rule.id}` | {variants} | {rule.text} |\n")
    return "".join(rows)


def test_the_page_lists_every_rule_word_for_word():
    assert PAGE.read_text().partition(HEADER)[2] == table(), f"run: python {__file__}"


def test_ids_are_unique_and_every_area_has_rules():
    ids = [case.id for case in _catalog.cases(["numpy", "torch"])]
    assert len(ids) == len(set(ids))
    assert {_catalog.area_of(id) for id in ids} == set(_catalog.AREAS)
    assert all(rule.text.endswith(".") for rule in _catalog.rules())


@pytest.mark.parametrize("size", [2, 5, 64])
@pytest.mark.parametrize("reduction", ["sum", "prod", "avg"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_bound_admits_any_order_of_reduction(dtype, reduction, size):
    terms = [_data.values([rank], (500,), dtype, reduction, size) for rank in range(size)]
    expected, bound = reduced(terms, reduction), _data.bound(terms, reduction)
    for order in (terms, terms[::-1]):
        total = order[0]
        for term in order[1:]:
            total = total * term if reduction == "prod" else total + term
        if reduction == "avg":
            total = total / numpy_dtype(dtype).type(size)
        assert _data.difference(total, expected, bound) is None
    assert _data.difference((expected + 3 * bound).astype(expected.dtype), expected, bound)


def test_moved_data_is_compared_by_its_bits():
    nan, zero = np.array([np.nan], np.float32), np.zeros(1, np.float32)
    assert _data.difference(nan, nan.copy()) is None
    assert "bytes" in _data.difference((nan.view(np.uint32) + 1).view(np.float32), nan)
    assert _data.difference(-zero, zero)
    assert _data.difference(nan, zero, np.ones(1))


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + HEADER + table())
