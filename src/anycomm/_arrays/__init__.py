"""Arrays of any framework: their adapters, conversions between them, and device memory."""

from anycomm._arrays.adapters import adapter_named, adapter_of, framework_of, frameworks, info_named
from anycomm._arrays.convert import describe, from_numpy, to_numpy

__all__ = [
    "adapter_named",
    "adapter_of",
    "describe",
    "framework_of",
    "frameworks",
    "from_numpy",
    "info_named",
    "to_numpy",
]
