"""The registry survives plugins. The broken ones here are real distributions, found on the path."""

import json
import os
import sys
import textwrap

import pytest

import ranks
from anycomm.plugin import BackendInfo, _registry, hookimpl, register

OFFER = """
from anycomm.plugin import BackendInfo, hookimpl
@hookimpl
def anycomm_backends():
    return [{}]
"""
# distribution: (its module, the name it is listed under, words of the reason)
BROKEN = {
    "no-import": ("import libfabric_missing", "no_import", "No module named 'libfabric_missing'"),
    "bad-syntax": ("def (", "bad_syntax", "SyntaxError"),
    "exits": ("raise SystemExit('no licence')", "exits", "no licence"),
    "too-new": (OFFER.format("BackendInfo('future', 99, list)"), "future", "plugin API 99"),
    "a-squatter": (OFFER.format("BackendInfo('shm', 1, list)"), "shm", "taken by anycomm"),
    "hook-raises": (OFFER.format("1 / 0"), "hook_raises", "ZeroDivisionError"),
    "wrong-type": (OFFER.format("'fast'"), "wrong_type", "in place of a BackendInfo"),
    "misspelt": (OFFER.format("").replace("_backends", "_backend"), "misspelt", "anycomm_backend"),
    "probe-raises": (
        OFFER.format("BackendInfo('probed', 1, list, unavailable=lambda: 1 / 0)"),
        "probed",
        "availability check failed",
    ),
}


def distribution(site, name, source):
    module = name.replace("-", "_")
    (site / f"{module}_plugin.py").write_text(source)
    info = site / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[anycomm]\n{module} = {module}_plugin\n")


@pytest.fixture(scope="module")
def anycomm(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, (source, _, _) in BROKEN.items():
        distribution(site, name, source)
    factory = "lambda: __import__('libvendor_missing')"
    distribution(site, "lazy", OFFER.format(f"BackendInfo('lazy', 1, {factory})"))
    path = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "COLUMNS": "400"}
    return lambda *words: ranks.command([sys.executable, "-m", "anycomm", *words], env=env)


@pytest.fixture(scope="module")
def listing(anycomm):
    done = anycomm("backends", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_listed_with_its_distribution_and_reason(listing, name):
    (row,) = [row for row in listing if row["distribution"] == name]
    assert (row["name"], row["available"]) == (BROKEN[name][1], False)
    assert BROKEN[name][2] in row["reason"]


def test_the_table_names_them_too(anycomm):
    table = anycomm("backends").stdout
    assert all(name in table for name in BROKEN), table


def test_the_rest_work(anycomm, listing):
    assert set(ranks.CPU_BACKENDS) <= {row["name"] for row in listing if row["available"]}
    done = anycomm("check", "--backend", "shm", "-k", "move.values")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "words"), [("future", "plugin API 99"), ("lazy", "libvendor_missing")]
)
def test_naming_one_gives_the_reason(anycomm, name, words):
    done = anycomm("check", "--backend", name)
    assert done.returncode == 2
    assert words in done.stderr and "Traceback" not in done.stderr


def test_listing_imports_no_framework():
    code = """
        import sys
        from anycomm.plugin._registry import registry
        assert len(registry().backends) >= 7
        print(*sorted({"torch", "paddle", "cupy", "mpi4py.MPI"} & set(sys.modules)))
    """
    done = ranks.command([sys.executable, "-c", textwrap.dedent(code)])
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


def test_starting_shm_leaves_out_the_slow_metadata_reader():
    code = "import sys, anycomm; anycomm.init('shm'); print('importlib.metadata' in sys.modules)"
    done = ranks.command([sys.executable, "-c", code])
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr


@pytest.fixture
def empty(monkeypatch):
    monkeypatch.setattr(_registry, "_registry", _registry.Registry([]))
    return _registry.registry()


def test_code_can_register_a_backend_or_a_plugin(empty):
    class Plugin:
        @hookimpl
        def anycomm_backends(self):
            return [BackendInfo("second", 1, list)]

    plugin = Plugin()
    for each in (BackendInfo("first", 1, list), plugin, plugin):
        register(each)
    assert [entry.name for entry in empty.backends] == ["first", "second"]


def test_code_is_refused_a_taken_name_or_another_api(empty):
    first = BackendInfo("mine", 1, list)
    register(first)
    with pytest.raises(ValueError, match="is taken"):
        register(BackendInfo("mine", 1, dict))
    with pytest.raises(ValueError, match="plugin API 0"):
        register(BackendInfo("old", 0, list))
    assert empty.backend("mine") is first
