"""JAX's arrays, which are immutable: a call that would write one gives a new one."""

from anycomm.plugin import ArrayAdapter, ArrayInfo, hookimpl

_TYPES = ("jaxlib._jax.ArrayImpl", "jaxlib.xla_extension.ArrayImpl", "jax._src.core.Tracer")


def _load_adapter() -> ArrayAdapter:
    from anycomm_jax._adapter import JaxArrays

    return JaxArrays()


@hookimpl
def anycomm_arrays() -> list[ArrayInfo]:
    return [ArrayInfo("jax", 1, _load_adapter, _TYPES)]
