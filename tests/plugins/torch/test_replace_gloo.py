"""`anycomm run --replace-gloo`, and its variable under other launchers."""

import json
import sys

import pytest

import ranks
from launched import free_port

NOTICE = "replacing torch's"
PROGRAM = """
import json, os, torch, torch.distributed as dist
import anycomm

def is_anycomm(group):
    return hasattr(group._get_backend(torch.device("cpu")), "calls")

comm = anycomm.init("torch-gloo")
dist.init_process_group("gloo")
groups = [dist.group.WORLD, dist.new_group(backend="gloo"), dist.new_group()]
dist.monitored_barrier()
dist.all_reduce(x := torch.ones(1))
with comm:
    driver = comm._lifecycle.group.drivers[-1]
    under = {type(each).__name__ for each in vars(driver.backend).values()}
    total = comm.all_reduce(torch.ones(1)).item()
found = [dist.get_backend(), [is_anycomm(group) for group in groups], x.item(), total]
if dist.get_rank() == 0:
    print(json.dumps([*found, "ProcessGroupGloo" in under]))
dist.destroy_process_group()
"""


def run(folder, program, *launcher, **variables):
    (script := folder / "program.py").write_text(program)
    result = ranks.command([*launcher, script], env={"GLOO_SOCKET_IFNAME": "lo", **variables})
    assert result.returncode == 0, result.stderr
    return result


def assert_replaced(result):
    assert json.loads(result.stdout) == ["gloo", [True] * 3, 2, 2, True]
    assert result.stderr.count(NOTICE) == 1


def test_an_unchanged_program_gets_anycomm(tmp_path):
    assert_replaced(run(tmp_path, PROGRAM, "anycomm", "run", "-n", 2, "--replace-gloo"))


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["anycomm_torch, torch", "torch, anycomm_torch"])
def test_another_launcher_needs_the_variable_and_one_import(tmp_path, imports):
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    assert_replaced(
        run(tmp_path, f"import {imports}{PROGRAM}", *torchrun, ANYCOMM_REPLACE_GLOO="1")
    )


@pytest.mark.slow
def test_it_is_off_unless_asked_for(tmp_path):
    result = run(tmp_path, f"import anycomm_torch{PROGRAM}", "anycomm", "run", "-n", 2)
    assert json.loads(result.stdout)[1] == [False] * 3
    assert NOTICE not in result.stderr


def test_a_program_without_torch_keeps_its_modules_and_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    program = "import sitecustomize, sys; print(sitecustomize.OWN, 'torch' in sys.modules)"
    launcher = "anycomm", "run", "-n", 1, "--replace-gloo"
    result = run(tmp_path, program, *launcher, PYTHONPATH=str(tmp_path))
    assert (result.stdout, result.stderr) == ("True False\n", "")


def test_the_import_alone_does_not_import_torch(tmp_path):
    program = "import anycomm_torch, sys; assert 'torch' not in sys.modules"
    run(tmp_path, program, sys.executable, ANYCOMM_REPLACE_GLOO="1")


def test_another_value_is_refused():
    line = [sys.executable, "-c", "import anycomm_torch"]
    result = ranks.command(line, env={"ANYCOMM_REPLACE_GLOO": "yes"})
    assert result.returncode and "ANYCOMM_REPLACE_GLOO is 1 or 0; got 'yes'" in result.stderr
