"""Errors that are also what Gloo's would be, since programs catch those as `RuntimeError`."""

from functools import cache
from typing import Any

import anycomm


class InvalidArgument(ValueError, RuntimeError):
    """Found before any data has moved."""


class SizeMismatch(anycomm.MismatchError, ValueError, RuntimeError):
    """Two ranks disagree on what passes between them. The group goes on."""


def as_runtime_error(error: anycomm.CommError) -> anycomm.CommError:
    if not isinstance(error, RuntimeError):
        kind: Any = type(error)
        error.__class__ = _with_runtime_error(kind)
        if isinstance(error, TimeoutError):  # programs look for that word in Gloo's
            error.args = (f"{error}\n  init_process_group and new_group take a timeout for calls",)
    return error


@cache
def _with_runtime_error(kind: Any) -> Any:
    def reduce(error: Any) -> tuple[Any, ...]:
        return kind, *kind.__reduce__(error)[1:]

    members = {"__module__": kind.__module__, "__reduce__": reduce}
    return type(kind.__name__, (kind, RuntimeError), members)
