"""The compiled modules. Everything else is in pyproject.toml."""

import os
from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE = "src/anycomm/_native"
SHM = "plugins/shm/anycomm_shm"
FLAGS = ["-O3", "-std=gnu11", "-g0"]


def extension(name, *sources):
    folder = os.path.dirname(sources[0])
    return Extension(
        name,
        list(sources),
        include_dirs=[folder, "include", numpy.get_include()],
        depends=[*glob(f"{folder}/*.h"), *glob("include/*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("_GNU_SOURCE", "1")],
        extra_compile_args=FLAGS,
    )


EXTENSIONS = [
    extension("anycomm._native.buffer", f"{NATIVE}/buffer.pyx"),
    extension("anycomm._native.recorder", f"{NATIVE}/recorder.pyx"),
    extension("anycomm._native.fast", f"{NATIVE}/fast.pyx"),
    extension(
        "anycomm_shm._channel",
        f"{SHM}/_channel.pyx",
        f"{SHM}/channel.c",
        f"{SHM}/messages.c",
        f"{SHM}/collectives.c",
        f"{SHM}/reduce.c",
    ),
]

setup(
    ext_modules=cythonize(
        EXTENSIONS,
        include_path=["src"],
        compiler_directives={"language_level": 3, "binding": False, "embedsignature": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
