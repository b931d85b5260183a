"""Runs many cases in one job on the stand-in, and gives each its own test."""

import contextlib
import os
import runpy
import traceback
from functools import cache

import numpy as np
import pytest

import ranks
import standin


class Cases:
    """A decorator that collects a module's cases. Each gets what `setup` yields, on every rank."""

    def __init__(self, n, setup=contextlib.nullcontext, **options):
        self.n, self.setup, self.options = n, setup, options
        self.functions = {}

    def __call__(self, function):
        self.functions[function.__name__] = function
        return function

    def tests(self, file, name="case"):
        """The test to put in the module `file`, whose global `name` is this object."""

        @cache
        def outcomes():
            return ranks.run(run_all, self.n, file, name, env=standin.env(**self.options))

        @pytest.mark.parametrize("case", list(self.functions))
        def test(case):
            for outcome in outcomes():
                assert outcome.returned and outcome.status == 0, outcome.output
                assert outcome.value[case] is None, outcome.value[case] + outcome.output

        return test


def run_all(file, name):
    cases = runpy.run_path(file)[name]
    problems = {}
    with cases.setup() as given:
        for title, function in cases.functions.items():
            os.write(1, f"running {title}\n".encode())
            try:
                function(given)
                assert not standin.take_faults()
                problems[title] = None
            except BaseException:  # pytest.raises fails with one that is not an Exception
                problems[title] = traceback.format_exc()
                standin.take_faults()
    return problems


def device(values, dtype="float32"):
    """An array that the current stream has yet to fill; `cupy.asarray` would poll the stream."""
    import cupy

    host = np.asarray(values, dtype)
    array = cupy.empty(host.shape, host.dtype)
    array.set(host)
    return array


def new_stream():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def faulted(text):
    """Asserts that the stand-in has found that fault."""
    faults = standin.take_faults()
    assert any(text in fault for fault in faults), faults
