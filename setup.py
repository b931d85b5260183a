"""The compiled modules. Everything else is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = "src/anycomm/_native"
SHM = "plugins/shm/anycomm_shm"
FLAGS = ["-O3", "-std=gnu11", "-g0", "-fvisibility=hidden", "-fno-plt"]
DIRECTIVES = {"language_level": 3, "binding": False, "embedsignature": True}


def extension(name, *sources):
    folder = os.path.dirname(sources[0])
    return Extension(
        name,
        list(sources),
        include_dirs=[folder, "include"],
        depends=[*glob(f"{folder}/*.h"), *glob("include/*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("_GNU_SOURCE", "1")],
        extra_compile_args=FLAGS,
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
            (translated,) = cythonize(module, include_path=["src"], compiler_directives=DIRECTIVES)
            module.sources = translated.sources
        super().run()


EXTENSIONS = [
    extension("anycomm._native.buffer", f"{NATIVE}/buffer.pyx"),
    extension("anycomm._native.recorder", f"{NATIVE}/recorder.pyx"),
    extension("anycomm._native.fast", f"{NATIVE}/fast.pyx"),
    extension("anycomm_mpi._direct", "plugins/mpi/anycomm_mpi/_direct.pyx"),
    extension(
        "anycomm_shm._channel",
        f"{SHM}/_channel.pyx",
        f"{SHM}/channel.c",
        f"{SHM}/copy.c",
        f"{SHM}/messages.c",
        f"{SHM}/collectives.c",
        f"{SHM}/reduce.c",
    ),
]

setup(
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": Compile},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
