"""What the NVIDIA driver offers, found without a framework and without creating a context."""

import ctypes
import os

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def probe_driver() -> tuple[int, str | None]:
    """The major CUDA version that the driver supports, and why it offers no GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, (
            "there is no NVIDIA driver: libcuda.so.1 was not found (install the driver, or start "
            "the container with --gpus all)"
        )
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    problem = None
    if status not in (0, _NO_DEVICE):
        problem = f"the NVIDIA driver failed to start, with CUDA error {status} (see nvidia-smi)"
    elif not count.value:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "see nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}"
        problem = f"the NVIDIA driver finds no GPU ({hint})"
    return version.value // 1000, problem
