"""CuPy's arrays, and NCCL through CuPy's binding."""

from anycomm.plugin import ArrayAdapter, ArrayInfo, Backend, BackendInfo, hookimpl


def _backend() -> type[Backend]:
    from anycomm_cupy._nccl import CupyNccl

    return CupyNccl


def _adapter() -> ArrayAdapter:
    from anycomm_cupy._arrays import CupyArrays

    return CupyArrays()


def _unavailable() -> str | None:
    from anycomm_cupy._probe import unavailable

    return unavailable()


@hookimpl
def anycomm_backends() -> list[BackendInfo]:
    return [
        BackendInfo(
            "cupy-nccl",
            1,
            _backend,
            memory=("cuda",),
            unavailable=_unavailable,
            distributions=(
                "cupy",
                "cupy-cuda12x",
                "cupy-cuda13x",
                "nvidia-nccl-cu12",
                "nvidia-nccl-cu13",
            ),
        )
    ]


@hookimpl
def anycomm_arrays() -> list[ArrayInfo]:
    return [ArrayInfo("cupy", 1, _adapter, ("cupy.ndarray",), memory=("cuda",))]
