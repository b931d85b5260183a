"""import-linter can't read Cython, so this holds the compiled modules to the same layers."""

import graphlib
import re
import tomllib

import ranks

ROOT = ranks.TESTS.parent
IMPORT = re.compile(r"^from anycomm\.([\w.]+) c?import|^c?import anycomm\.([\w.]+)", re.M)


def imports():
    found = {}
    for file in (*ROOT.glob("src/anycomm/*/*.pyx"), *ROOT.glob("src/anycomm/*/*.pxd")):
        names = {first or second for first, second in IMPORT.findall(file.read_text())}
        found.setdefault(f"{file.parent.name}.{file.stem}", set()).update(names)
    assert len(found) > 10
    return found


def test_compiled_modules_import_only_downward():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [layers] = [each["layers"] for each in contracts["contracts"] if "containers" in each]
    depth = {name: at for at, layer in enumerate(layers) for name in layer.split(" | ")}
    for module, names in imports().items():
        own = module.partition(".")[0]
        for name in {name.partition(".")[0] for name in names} - {own}:
            assert depth[name] > depth[own], f"{module} imports {name}"


def test_compiled_modules_import_in_no_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    path = [f"_core.{name}" for name in ("drivers", "request", "collective", "communicator")]
    assert sorted(path, key=order.index) == path
