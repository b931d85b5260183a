"""Where a test with the `comm` fixture runs, from its marker, the command line and the ini file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

VARIABLE = "ANYCOMM_PYTEST"
"""Makes a pytest process a rank, and holds what its parent found."""


@dataclass(frozen=True)
class World:
    backend: str
    ranks: int
    device: str | None = None
    check: bool | None = None
    timeout: float = 60.0
    """For each call."""
    deadline: float = 300.0
    """For the whole test."""

    def __str__(self) -> str:
        return f"{self.backend}-n{self.ranks}"


def setting(config: pytest.Config, name: str) -> list[str]:
    text = config.getoption(f"anycomm_{name}") or config.getini(f"anycomm_{name}")
    return str(text).replace(",", " ").split()


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, int | str) else list(value or ())


def worlds(metafunc: pytest.Metafunc, available: Callable[[str | None], list[str]]) -> list[World]:
    """A marker says what a test needs, so it comes before the settings."""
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
