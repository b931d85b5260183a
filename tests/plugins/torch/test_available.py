import ctypes
import sys
from types import SimpleNamespace

import pytest

import ranks
from anycomm_torch import _available


def driver(status, gpus):
    def count(pointer):
        pointer._obj.value = gpus
        return 0

    return lambda name: SimpleNamespace(
        cuInit=lambda flags: status, cuDeviceGetCount=count, cuDriverGetVersion=lambda pointer: 0
    )


def no_driver(name):
    raise OSError(name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(_available, "_folder", lambda: tmp_path)
    return tmp_path


def test_no_torch(monkeypatch):
    monkeypatch.setattr(_available, "_folder", lambda: None)
    assert "anycomm[torch]" in _available.gloo_unavailable()
    assert "anycomm[torch]" in _available.nccl_unavailable()


@pytest.mark.parametrize(("version", "old"), [("2.9.1", True), ("2.11.0a0+git1", False)])
def test_oldest_version(monkeypatch, version, old):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    assert ("too old" in str(_available.gloo_unavailable())) == old


def test_cpu_build(folder):
    assert "not a CUDA build" in _available.nccl_unavailable()


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (no_driver, "no NVIDIA driver"),
        (driver(803, 0), "CUDA error 803"),
        (driver(100, 0), "finds no GPU"),
        (driver(0, 2), "None"),
    ],
)
def test_cuda_build(folder, monkeypatch, load, reason):
    (folder / "lib").mkdir()
    (folder / "lib" / "libtorch_cuda.so").touch()
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert reason in str(_available.nccl_unavailable())


def test_the_hooks_import_no_torch():
    program = """
import sys, types, anycomm_torch as plugin
assert [info.unavailable() for info in plugin.anycomm_backends()][0] is None
assert plugin.anycomm_arrays()
assert plugin.anycomm_adopt(types.SimpleNamespace(world_pg=1)) is None
assert "torch" not in sys.modules
"""
    result = ranks.command([sys.executable, "-c", program])
    assert result.returncode == 0, result.stderr
