"""What `cupy-nccl` lacks on this machine, found without importing CuPy or creating a context."""

import ctypes.util
import os
import sys
from importlib import metadata, util
from pathlib import Path

from anycomm_nccl.probe import probe_driver

_NCCL = "libnccl.so.2"


def unavailable() -> str | None:
    driver, problem = probe_driver()
    built = _cupy_cuda_version()
    cuda = built or (12 if driver == 12 else 13)
    problems = []
    if util.find_spec("cupy") is None:
        problems.append(f'CuPy is not installed (pip install "anycomm[cuda{cuda}]")')
    if problem:
        problems.append(problem)
    elif built and driver < built:
        problems.append(
            f"the NVIDIA driver is for CUDA {driver} and CuPy is built for CUDA {built} (update "
            f"the driver, or replace cupy-cuda{built}x with cupy-cuda{driver}x)"
        )
    if not _has_nccl():
        problems.append(f"NCCL is not installed (pip install nvidia-nccl-cu{cuda})")
    return "; ".join(problems) or None


def _cupy_cuda_version() -> int | None:
    wheels = (n for n in (13, 12) if any(metadata.distributions(name=f"cupy-cuda{n}x")))
    return next(wheels, None)


def _has_nccl() -> bool:
    """Looks where CuPy does. Loading a copy here could shadow the one that torch needs."""
    if _NCCL in Path("/proc/self/maps").read_text(errors="replace"):
        return True
    prefixes = [sys.prefix, *map(os.environ.get, ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"))]
    installer = Path(os.environ.get("CUPY_CUDA_LIB_PATH") or os.path.expanduser("~/.cupy/cuda_lib"))
    folders = [
        *(Path(entry, "nvidia/nccl/lib") for entry in sys.path),
        *(Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry),
        *(Path(prefix, lib) for prefix in prefixes if prefix for lib in ("lib", "lib64")),
        *installer.glob("*/nccl/*/lib*"),
    ]
    found = any(os.path.exists(folder / _NCCL) for folder in folders)
    return found or ctypes.util.find_library("nccl") is not None
