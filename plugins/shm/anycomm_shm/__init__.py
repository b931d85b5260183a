"""The `shm` backend: shared memory among the ranks of one host."""

from anycomm.plugin import Backend, BackendInfo, hookimpl


def _load() -> type[Backend]:
    from anycomm_shm._backend import ShmBackend

    return ShmBackend


@hookimpl
def anycomm_backends() -> list[BackendInfo]:
    return [BackendInfo("shm", 1, _load, one_host=True)]
