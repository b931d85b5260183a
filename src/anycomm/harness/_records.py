"""Converts dataclasses to and from JSON, checking each value against its field's type.

A record's `extra` field holds the keys that this version doesn't know, so that none is lost.
"""

import dataclasses
import math
import reprlib
import types
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

_WANTED = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    list: "a list",
    tuple: "a list",
    dict: "an object",
}
_LARGEST = 2**63

_hints = cache(get_type_hints)


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        known = {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        extra = known.pop("extra")
        return known | {key: item for key, item in extra.items() if key not in known}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return value


def decode(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. Raises ValueError, naming `where` it doesn't fit."""
    if kind is Any:
        return value
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is types.UnionType:
        return None if value is None else decode(arguments[0], value, where)
    if dataclasses.is_dataclass(kind):
        return _record(kind, decode(dict, value, where), where)
    if origin in (int, float):
        finite = type(value) in (int, float) and abs(value) < math.inf
        if not finite or (origin is int and value != int(value)):
            raise _misfit(where, _WANTED[origin], value)
        if not 0 <= value < _LARGEST:
            raise _misfit(where, "from 0 to 2^63", value)
        return origin(value)
    if type(value) is not (list if origin is tuple else origin):
        raise _misfit(where, _WANTED[origin], value)
    if origin is tuple and len(value) != len(arguments):
        raise _misfit(where, f"a list of {len(arguments)} numbers", value)
    if origin in (list, tuple):
        return origin(decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    return value


def _record(kind: Any, data: dict[str, Any], where: str) -> Any:
    known = {}
    for field in dataclasses.fields(kind):
        inside = f"{where}.{field.name}".lstrip(".")
        if field.name in data and field.name != "extra":
            known[field.name] = decode(_hints(kind)[field.name], data[field.name], inside)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{inside} is missing")
    try:
        return kind(**known, extra={key: item for key, item in data.items() if key not in known})
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _misfit(where: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"{where} must be {wanted}; got {reprlib.repr(value)}")
