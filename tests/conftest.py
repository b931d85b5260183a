"""Leaves some Gloo variants of the core's and the runtime's tests to `make test-slow`.

Each spends most of its time importing a framework on every rank. Every run still has the
conformance suite on both Gloo backends, and each plugin's own tests.
"""

import pytest

SLOW_VARIANTS = {
    "paddle-gloo": ("tests/core/", "tests/runtime/", "tests/plugins/shm/"),
    "torch-gloo": ("tests/runtime/test_disturbances", "tests/runtime/test_ending"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        if isinstance(backend, str) and item.nodeid.startswith(SLOW_VARIANTS.get(backend, ())):
            item.add_marker(pytest.mark.slow)
