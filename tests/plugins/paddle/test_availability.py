"""What `anycomm backends` says of Paddle, which it must not import."""

import sys
from importlib.machinery import ModuleSpec

import pytest

import ranks
from anycomm_paddle import _availability


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(version="3.3.1", cuda="False", nccl="0"):
        major, minor, _ = version.split(".")
        constants = {"full_version": version, "major": major, "minor": minor}
        constants |= {"cuda_version": cuda, "nccl_version": nccl}
        (tmp_path / "version").mkdir()
        text = "".join(f"{name:16} = {value!r}\n" for name, value in constants.items())
        (tmp_path / "version" / "__init__.py").write_text(text)
        spec = ModuleSpec("paddle", None, origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(_availability, "find_spec", lambda name: spec)

    monkeypatch.setattr(_availability, "find_spec", lambda name: None)
    monkeypatch.setattr(_availability, "probe_driver", lambda: (13, None))
    return write


def test_no_paddle(install):
    assert "anycomm[paddle]" in _availability.why_no_gloo()
    assert "paddlepaddle-gpu" in _availability.why_no_nccl()


@pytest.mark.parametrize(
    ("build", "gloo", "nccl"),
    [
        ({}, None, "without CUDA"),
        ({"cuda": "12.9"}, None, "without NCCL"),
        ({"cuda": "12.9", "nccl": "2273"}, None, None),
        ({"cuda": "12.9", "nccl": "2273", "version": "0.0.0"}, None, None),
        ({"cuda": "11.8", "nccl": "2160", "version": "2.6.2"}, "too old", "too old"),
    ],
)
def test_builds(install, build, gloo, nccl):
    install(**build)
    for reason, wanted in [
        (_availability.why_no_gloo(), gloo),
        (_availability.why_no_nccl(), nccl),
    ]:
        assert wanted in reason if wanted else reason is None


def test_listing_and_foreign_objects_import_no_paddle():
    program = """if True:
        import sys, anycomm_paddle
        for info in anycomm_paddle.anycomm_backends():
            print(info.name, info.unavailable())
        assert anycomm_paddle.anycomm_adopt(object()) is None
        assert "paddle" not in sys.modules
    """
    result = ranks.command([sys.executable, "-c", program], env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    gloo, nccl = result.stdout.splitlines()
    assert gloo == "paddle-gloo None"
    assert "NVIDIA driver" in nccl
