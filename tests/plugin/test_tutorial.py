"""Follows docs/plugins.md: writes each file that it shows, and runs each command."""

import re
import shlex
from pathlib import Path

import pytest

import ranks

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"


@pytest.mark.slow
def test_the_tutorial_works(tmp_path, install):
    env, printed = {}, {}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if language != "sh":
            name = text.partition("\n")[0].removeprefix("# ")
            (tmp_path / name).write_text(text)
            if name == "pyproject.toml":
                env = install(tmp_path)
                (tmp_path / "anycomm_sockets.py").unlink()  # only the installed copy is left
            continue
        for line in text.splitlines():
            done = ranks.command(shlex.split(line), env=env, cwd=tmp_path, deadline=400)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            printed.setdefault(line.split()[1], []).append(done.stdout)
    assert re.search(r"\d{3} passed, 0 failed", printed["check"][0])
    assert re.search(r"\d passed, 0 failed, 0 skipped", printed["check"][1])
    assert printed["run"][0].count("[6]") == 3
    assert "sockets" in printed["backends"][0] and "sockets" in printed["bench"][0]
    assert re.search(r"\d{3} passed", printed["test_sockets.py"][0])


def test_the_worked_example_is_the_jax_plugin():
    source = (PAGE.parents[1] / "plugins/jax/anycomm_jax/_adapter.py").read_text()
    assert f"# _adapter.py\n{source[source.index('import') :]}```" in PAGE.read_text()
