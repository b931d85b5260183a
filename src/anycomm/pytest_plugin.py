"""The pytest plugin: tests on several ranks with the `comm` fixture, and the conformance suite.

pytest loads this in every run, so it imports and starts nothing until a test asks for it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from anycomm import Communicator

__all__ = ["comm", "conformance_tests"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("anycomm")
    for name, metavar, text in (
        ("backends", "A,B", "backends for the `comm` fixture (default: all that are available)"),
        ("ranks", "N,M", "numbers of ranks for the `comm` fixture (default: 2)"),
        ("plugins", "MODULE,...", "anycomm plugins to load that aren't installed"),
    ):
        group.addoption(f"--anycomm-{name}", metavar=metavar, help=text)
        parser.addini(f"anycomm_{name}", text)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    if "ANYCOMM_PYTEST" in os.environ:
        from anycomm.harness._pytest.rank import Rank

        config.pluginmanager.register(Rank(config), "anycomm-ranks")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "anycomm(ranks=None, backends=None, device=None, check=None, timeout=60, deadline=300): "
        "where a test with the `comm` fixture runs.",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # Absent if a project has a `comm` fixture of its own.
    if "_anycomm_world" in metafunc.fixturenames:
        from anycomm.harness._pytest.parent import Parent
        from anycomm.harness._pytest.worlds import worlds

        plugins = metafunc.config.pluginmanager
        if not plugins.has_plugin("anycomm-ranks"):
            plugins.register(Parent(metafunc.config), "anycomm-ranks")
        available = plugins.get_plugin("anycomm-ranks").available  # type: ignore[union-attr]
        found = worlds(metafunc, available)
        metafunc.parametrize("_anycomm_world", found, ids=map(str, found), indirect=True)


@pytest.fixture
def _anycomm_world(request: pytest.FixtureRequest) -> Any:
    if not hasattr(request, "param"):
        pytest.fail("name `comm` as an argument of the test, or of one of its fixtures")
    return request.param


@pytest.fixture
def comm(request: pytest.FixtureRequest, _anycomm_world: Any) -> "Iterator[Communicator]":
    """A new Communicator. The test runs on each of its ranks, once for each backend."""
    ranks: Any = request.config.pluginmanager.get_plugin("anycomm-ranks")
    yield from ranks.communicator(_anycomm_world)


def conformance_tests(
    backend: str,
    *,
    ranks: int | Sequence[int] = (2, 3),
    device: str | None = None,
    arrays: Sequence[str] = (),
    skip: Mapping[str, str] | None = None,
    plugins: Sequence[str] = (),
    timeout: float = 30.0,
    huge: bool = False,
) -> Callable[..., None]:
    """A test for each case of `anycomm check`: `test_conformance = conformance_tests("mine")`.

    The options are those of the command. `skip` maps patterns to reasons.
    """
    from anycomm.harness._pytest.suite import build
    from anycomm.harness.conformance._runner import Settings

    skips = tuple((skip or {}).items())
    settings = [
        Settings(
            n,
            device=device,
            arrays=tuple(arrays),
            timeout=timeout,
            plugins=tuple(plugins),
            skips=skips,
        )
        for n in ([ranks] if isinstance(ranks, int) else ranks)
    ]
    return build(backend, settings, huge)
