"""Where a test with the `comm` fixture runs, from its marker, the command line and the ini file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

VARIABLE = "ANYCOMM_PYTEST"
"""The environment variable that makes a pytest process a rank. It holds the parent's plan."""


@dataclass(frozen=True)
class World:
    backend: str
    ranks: int
    device: str | None = None
    check: bool | None = None
    timeout: float = 60.0
    """The seconds allowed for each call."""
    deadline: float = 300.0
    """The seconds allowed for the whole test."""

    def __str__(self) -> str:
        return f"{self.backend}-n{self.ranks}"


def setting(config: pytest.Config, name: str) -> list[str]:
    text = config.getoption(f"anycomm_{name}") or config.getini(f"anycomm_{name}")
    return str(text).replace(",", " ").split()


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, int | str) else list(value or ())


def worlds(metafunc: pytest.Metafunc, available: Callable[[str | None], list[str]]) -> list[World]:
    """The backends and sizes to run a test on. Its marker overrides the settings."""
    options: dict[str, Any] = {}
    for marker in reversed(list(metafunc.definition.iter_markers("anycomm"))):
        if marker.args:
            pytest.fail("the anycomm marker takes only keywords, such as ranks=3", pytrace=False)
        options |= marker.kwargs
    config = metafunc.config
    sizes = _listed(options.pop("ranks", None)) or setting(config, "ranks") or [2]
    if not all(str(size).isdigit() and int(size) > 0 for size in sizes):
        pytest.fail(f"anycomm's ranks must be whole numbers from 1, not {sizes}", pytrace=False)
    named = _listed(options.pop("backends", None)) or setting(config, "backends")
    if unknown := set(options) - {"device", "check", "timeout", "deadline"}:
        pytest.fail(f"the anycomm marker has no option {min(unknown)!r}", pytrace=False)
    backends = named or available(options.get("device"))
    return [World(backend, int(size), **options) for backend in backends for size in sizes]
