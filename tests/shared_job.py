"""Runs many named cases in one job, each on a communicator of its own."""

import traceback

import pytest

import anycomm
import ranks

SHM_THEN_SLOW = [
    name if name == "shm" else pytest.param(name, marks=pytest.mark.slow)
    for name in ranks.CPU_BACKENDS
]
"""The backends for cases that hardly depend on one: only `shm` runs every time."""


class Cases(dict):
    """As a decorator, it adds a function whose first argument is the communicator."""

    def __call__(self, function):
        self[function.__name__] = function
        return function

    def run(self, backend, *arguments):
        """On a rank: the traceback of each case that failed."""
        failures = {}
        for name, function in self.items():
            try:
                with anycomm.init(backend, timeout=60) as comm:
                    function(comm, *arguments)
            except (Exception, pytest.fail.Exception):
                failures[name] = traceback.format_exc()
        return failures


def assert_passed(name, failures_by_rank):
    found = [failures[name] for failures in failures_by_rank if name in failures]
    assert not found, "\n".join(found)
