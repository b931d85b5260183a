"""Whether each backend can run here, found without importing torch, which takes seconds."""

import re
from importlib import util
from pathlib import Path

_OLDEST = (2, 11)


def gloo_unavailable() -> str | None:
    if _folder() is None:
        return 'PyTorch is not installed; run pip install "anycomm[torch]"'
    from importlib import metadata  # slow, and every init loads this plugin

    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:  # a source tree on the path
        return None
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < _OLDEST:
        return f'PyTorch {version} is too old; run pip install "torch>=2.11"'
    return None


def nccl_unavailable() -> str | None:
    folder, reason = _folder(), gloo_unavailable()
    if folder is None or reason:
        return reason
    if not (folder / "lib" / "libtorch_cuda.so").exists():
        return "this PyTorch is not a CUDA build; install one from https://pytorch.org/get-started"
    from anycomm_nccl.probe import probe_driver

    return probe_driver()[1]


def _folder() -> Path | None:
    spec = util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None
