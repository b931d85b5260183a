"""The compiled modules. Everything else is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=gnu11", "-g0", "-fvisibility=hidden", "-fno-plt"]
DIRECTIVES = {
    "language_level": 3,
    "binding": False,
    "embedsignature": False,
    "auto_pickle": False,
    "annotation_typing": False,
    "initializedcheck": False,
}


def extension(source, *c_sources, optimise="-O2"):
    """A module named after its path below src or its plugin's folder."""
    parts = os.path.splitext(source)[0].split("/")
    folder = os.path.dirname(source)
    return Extension(
        ".".join(parts[1:] if parts[0] == "src" else parts[2:]),
        [source, *c_sources],
        include_dirs=[folder, "include", "src/anycomm/_core"],
        depends=[*glob(f"{folder}/*.h"), *glob("include/*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("_GNU_SOURCE", "1")],
        extra_compile_args=[optimise, *FLAGS],
    )


class Compile(build_ext):
    """Runs Cython only when compiling, so that metadata and the sdist don't wait for it."""

    def run(self):
        # The Makefile's environments share one build in the checkout.
        if self.editable_mode and os.environ.get("ANYCOMM_SKIP_COMPILE"):
            return
        import numpy
        from Cython.Build import cythonize

        for module in self.extensions:
            module.include_dirs.append(numpy.get_include())
            (translated,) = cythonize(
                module,
                include_path=["src", "include", "plugins/nccl"],
                compiler_directives=DIRECTIVES,
            )
            module.sources = translated.sources
        super().run()


SHM = "plugins/shm/anycomm_shm"
NCCL = "plugins/nccl/anycomm_nccl"
TORCH = "plugins/torch/anycomm_torch/_distributed"
ADAPTERS = sorted(glob("plugins/*/*/_arrays.py"))
KERNELS = "src/anycomm/_core/kernels.pyx"
EXTENSIONS = [
    *map(extension, sorted({*glob("src/anycomm/*/*.pyx")} - {KERNELS})),
    extension(KERNELS, optimise="-O3"),
    extension("plugins/mpi/anycomm_mpi/_calls.pyx", optimise="-O3"),
    extension(f"{SHM}/_channel.pyx", *sorted(glob(f"{SHM}/[!_]*.c")), optimise="-O3"),
    extension(f"{NCCL}/_cuda.pyx"),
    extension(f"{NCCL}/_streams.pyx", *sorted(glob(f"{NCCL}/[!_]*.c"))),
    extension(f"{NCCL}/_calls.pyx"),
    # Plain Python, compiled because the adapters run for every array of every call.
    *map(extension, ADAPTERS),
    *map(extension, sorted(glob(f"{TORCH}/*.pyx"))),
    # Plain Python too, compiled for speed and so that torch.compile doesn't trace into it.
    *(extension(f"{TORCH}/{name}.py") for name in ("calls", "group", "mailbox", "plans", "work")),
]

setup(
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": Compile},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
