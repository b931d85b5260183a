"""Tells which types run code of the program's own when they are pickled."""

import sys
from functools import cache

from anycomm._arrays.adapters import frameworks

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")


@cache
def _harmless_packages() -> frozenset[str]:
    """Those whose hooks write to no array: Python's own, and the array frameworks."""
    packages = {name.partition(".")[0] for info in frameworks() for name in info.types}
    return sys.stdlib_module_names | packages


def has_hook(cls: type) -> bool:
    """Whether pickling an instance may overwrite an array that was given earlier."""
    if issubclass(cls, type):  # a class is pickled by name
        return False
    for name in _HOOKS:
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        # The function's module comes first: namedtuple and dataclass put theirs in your class.
        module = getattr(vars(owner).get(name), "__module__", None) or owner.__module__
        if str(module).partition(".")[0] not in _harmless_packages():
            return True
    return False
