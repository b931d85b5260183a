"""torch's real CUDA build, on the stand-in. See README.md here.

ranks.values(body, 2, env=cuda_torch.env(), within=cuda_torch.WITHIN)
"""

import fcntl
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import standin

HERE = Path(__file__).resolve().parent
VENV = HERE.parents[2] / ".venv-cuda"
PYTHON = VENV / "bin" / "python"
WITHIN = ("sh", "-c", 'shift; exec "$0" "$@"', str(PYTHON))
"""Runs a Python command line with that environment's Python instead."""

# Each library's source, the prefix of its functions, and what those that it lacks return.
_LIBRARIES = {
    "libcuda.so.1": ("driver.cpp", "cu[A-Z]", 801),
    "libnccl.so.2": ("nccl.cpp", "nccl", 5),
    "libcudart.so.13": ("runtime.cpp", "_*cuda", 801),
}


def _functions(library, prefix):
    listing = subprocess.run(["nm", "-D", library], capture_output=True, text=True, check=True)
    return set(re.findall(rf" [TW] ({prefix}\w*)", listing.stdout))


def _compile(folder, nvidia):
    def cxx(name, *words):
        includes = [HERE / "native", standin.HERE / "native", *nvidia.glob("*/include")]
        flags = ["-std=c++17", "-shared", "-fPIC", *(f"-I{path}" for path in includes)]
        flags += [f'-DSTANDIN_NO_KERNEL="{standin.NO_KERNEL}"', "-Wno-deprecated-declarations"]
        link = [f"-Wl,--no-as-needed,-soname,{name},-rpath,$ORIGIN", "-o", name]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, *link, *words], cwd=folder, check=True)

    for name, (source, prefix, status) in _LIBRARIES.items():
        extended, alias = standin.build() / name, folder / f"standin-{name}"
        if real := next(nvidia.glob(f"*/lib/{name}"), None):
            wanted = _functions(real, prefix)
        else:  # the driver comes with no package
            header = next(nvidia.glob("*/include/cuda.h")).read_text()
            wanted = set(re.findall(r"(?:CUDAAPI|#define \w+) +(?:\w+\()?(cu[A-Z]\w*)", header))
        lacking = wanted - (_functions(extended, prefix) if extended.exists() else set())
        lines = [f"LACKING({function}, {status})" for function in sorted(lacking)]
        (folder / "lacking.cpp").write_text("\n".join(['#include "lacking.h"', *lines]))
        words = [HERE / "native" / source, "lacking.cpp"]
        if extended.exists():
            # A library can't need another of its own name, so that one gets a second name.
            alias.unlink(missing_ok=True)
            cxx(alias.name, "-xc++", os.devnull)
            cxx(name, *words, alias)
            alias.unlink()
            alias.symlink_to(extended)
        else:
            cxx(name, *words, "-Wl,--default-symver")  # torch asks for versioned symbols


@cache
def build():
    """The folder of the compiled libraries, which is kept until their source changes."""
    nvidia = next(VENV.glob("lib/*/site-packages/nvidia"), None)
    assert nvidia, f"{VENV} is missing; run make {VENV.name}/installed"
    digest = hashlib.sha256(str(sorted(nvidia.parent.glob("torch-*"))).encode())
    for file in [Path(__file__), *sorted((HERE / "native").rglob("*.*"))]:
        digest.update(file.read_bytes())
    folder = standin.build() / f"torch-{digest.hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _compile(folder, nvidia)
            (folder / "complete").touch()
    return folder


def env(**options):
    """`standin.env`, for a process that runs `PYTHON`."""
    variables = standin.env(**options)
    for name, first in (("PYTHONPATH", HERE / "site"), ("LD_LIBRARY_PATH", build())):
        variables[name] = f"{first}{os.pathsep}{variables[name]}"
    # torch's own search path comes before LD_LIBRARY_PATH, but not before what is loaded.
    return variables | {"LD_PRELOAD": " ".join(_LIBRARIES)}
