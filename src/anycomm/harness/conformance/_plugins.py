"""Plugins that are named on the command line, and not installed."""

import importlib
import sys
from collections.abc import Iterable

from anycomm.plugin import register


def load_plugins(modules: Iterable[str]) -> None:
    """Import and register each. They may be in the working directory."""
    for name in modules:
        if "" not in sys.path:
            sys.path.append("")
        register(importlib.import_module(name))
