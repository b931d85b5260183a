"""What a backend lacks on this machine, found without importing Paddle."""

import re
from importlib.util import find_spec
from pathlib import Path

from anycomm_nccl.probe import probe_driver

_OLDEST = (3, 3)
_GPU_BUILD = "install paddlepaddle-gpu for your CUDA version, as paddlepaddle.org.cn describes"


def _build() -> dict[str, str] | None:
    """The constants that Paddle's build wrote down, or None if there is no Paddle."""
    spec = find_spec("paddle")
    if spec is None or spec.origin is None:
        return None
    file = Path(spec.origin).parent / "version" / "__init__.py"
    if not file.exists():
        return None
    return dict(re.findall(r"^(\w+) *= *'(.*)'", file.read_text(), re.MULTILINE))


def _too_old(build: dict[str, str]) -> str | None:
    version = int(build["major"]), int(build["minor"])
    if (0, 0) < version < _OLDEST:  # nightly builds call themselves 0.0
        return f"Paddle {build['full_version']} is too old; upgrade it to 3.3 or later"
    return None


def why_no_gloo() -> str | None:
    build = _build()
    if build is None:
        return 'Paddle is not installed; pip install "anycomm[paddle]"'
    return _too_old(build)


def why_no_nccl() -> str | None:
    build = _build()
    if build is None:
        problem: str | None = f"Paddle is not installed; {_GPU_BUILD}"
    elif build.get("cuda_version", "False") == "False":
        problem = f"this Paddle was built without CUDA; in its place, {_GPU_BUILD}"
    elif build.get("nccl_version", "0") == "0":
        problem = f"this Paddle was built without NCCL; in its place, {_GPU_BUILD}"
    else:
        problem = _too_old(build)
    return "; also, ".join(filter(None, [problem, probe_driver()[1]])) or None
