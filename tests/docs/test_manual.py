"""The manual's code runs on real ranks, and its references agree with the product."""

import inspect
import re
import shlex
from importlib import import_module
from operator import attrgetter

import numpy as np
import pytest
import typer

import anycomm
import ranks
from anycomm._cli import app
from anycomm._dtypes import ITEMSIZE, reductions_of

ROOT = ranks.TESTS.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def read(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.S | re.M)


def section(page, title):
    return re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", read(page), re.S | re.M)[1]


def rows(text, header):
    """For the tables whose first column has this header: each row's cells, as their `code`."""
    tables = re.findall(rf"^\| {header} \|.*\n\| ---.*\n((?:\|.*\n)+)", text, re.M)
    lines = "".join(tables).splitlines()
    assert lines
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def first_column(text, header):
    return [code for row in rows(text, header) for code in row[0]]


def run_page(page):
    code = blocks(page, "python")
    assert code
    exec(compile("\n".join(code), page, "exec"), {})


def test_the_readmes_program_prints_what_it_shows(tmp_path):
    (tmp_path / "hello.py").write_text(blocks("README.md", "python")[0])
    line, _, output = blocks("README.md", "console")[0].partition("\n")
    result = ranks.command(shlex.split(line)[1:], cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, output), result.stderr


def guide_and_api():
    run_page("docs/api.md")
    run_page("docs/guide.md")
    run_page("docs/containers.md")


def test_the_guide_and_the_api_reference_run():
    ranks.values(guide_and_api, 3)


def elastic():
    run_page("docs/elastic.md")


def test_the_page_on_meeting_and_rebuilding_runs():
    ranks.values(elastic, 1)


def porting(backend):
    run_page("docs/porting.md")
    table = rows(read("docs/porting.md"), "anycomm")
    comm = anycomm.init(backend)
    names = {"comm": comm, "x": np.ones(3), "y": np.ones(3), "rows": np.ones((2, 3))}
    names |= {"obj": "a", "objs": ["a", "b"], "root": 0, "color": 0, "key": 0}
    names |= {"src": 1 - comm.rank, "dst": 1 - comm.rank}
    for calls, *_ in table:
        eval(calls[comm.rank % len(calls)], names)  # of a pair, each rank makes one

    libraries = [
        (1, "torch", "distributed"),
        (2, "paddle", "distributed"),
        (3, "mpi4py.MPI", "Comm"),
        (4, "cupyx.distributed", "NCCLBackend"),
    ]
    return [
        (module, name)
        for column, module, owner in libraries[comm.rank :: 2]
        for row in table
        for name in row[column]
        if not hasattr(attrgetter(owner)(import_module(module)), name)
    ]


def test_the_porting_page_runs_and_names_real_functions():
    assert ranks.values(porting, 2, "mpi") == [[], []]


def written(name, function):
    """A signature as the reference writes it."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def public(owner, test):
    return {name: item for name, item in vars(owner).items() if name[0] != "_" and test(item)}


@pytest.mark.parametrize("name", ["Communicator", "Work"])
def test_the_reference_has_every_methods_signature(name):
    methods = public(getattr(anycomm, name), inspect.isroutine)
    listed = first_column(section("docs/api.md", name), "method")
    assert sorted(listed) == sorted(written(*method) for method in methods.items())


def test_the_reference_has_every_other_public_name():
    page = read("docs/api.md")
    exported = {name: getattr(anycomm, name) for name in anycomm.__all__}
    functions = {written(*item) for item in exported.items() if inspect.isroutine(item[1])}
    assert set(first_column(page, "function")) == functions
    classes = {name for name, item in exported.items() if inspect.isclass(item)}
    assert {*first_column(page, "error"), "Communicator", "Invitation", "Work"} == classes
    attributes = public(anycomm.Communicator, inspect.isdatadescriptor)
    assert set(first_column(page, "attribute")) == set(attributes)


def test_the_reference_has_every_dtypes_reductions():
    table = rows(read("docs/api.md"), "dtypes")
    listed = {dtype: set(ops) for dtypes, ops, _ in table for dtype in dtypes}
    assert listed == {dtype: set(reductions_of(dtype)) for dtype in ITEMSIZE}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_option(name):
    words = [word for item in COMMANDS[name].params for word in (*item.opts, *item.secondary_opts)]
    listed = first_column(section("docs/cli.md", f"anycomm {name}"), "option")
    assert sorted(listed) == sorted(word for word in words if word.startswith("-"))


def test_the_reference_has_every_variable():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("plugins/*/anycomm_*/**/*.py")]
    used = {name for file in files for name in re.findall(r"\bANYCOMM_\w+", file.read_text())}
    assert set(re.findall(r"\bANYCOMM_\w+", read("docs/cli.md"))) == used


def test_contributing_has_every_make_target():
    targets = set(re.findall(r"^([a-z-]+):.*##", read("Makefile"), re.M)) - {"help"}
    assert set(re.findall(r"^\| `make (\S+)`", read("docs/contributing.md"), re.M)) == targets


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/.*?)\)", section("README.md", "Documentation"))
    assert sorted(listed) == PAGES[1:]


def prose(file):
    return re.sub(r"^```.*?^```", "", file.read_text(), flags=re.S | re.M)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    file = ROOT / page
    for path, anchor in re.findall(r"\]\((?!https?:)([^#)\s]*)#?([^)\s]*)\)", prose(file)):
        target = file.parent / path if path else file
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.M)
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{path}#{anchor}"
