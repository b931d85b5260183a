"""A real Slurm on hosts that are namespaces. The last host is the head, and the rest are nodes.

Each host's daemons have a PID namespace of their own, so they and their jobs end with the cluster.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import hosts
from hosts import ADDRESSES, NAMES

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sinfo", "srun")
_PMIX = "*/pmix2/lib/libpmix.so"
_SETTINGS = """\
ClusterName=test
SlurmctldHost={head}({address})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
# The nodes claim more CPUs than the machine has.
SlurmdParameters=config_overrides
# PMIx fails if nodes share this folder, as they do /tmp.
TmpFS=/dev/shm
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
{nodes}
PartitionName=all Nodes=ALL Default=YES OverSubscribe=YES
"""


class Slurm:
    def __init__(self, made):
        self.hosts = made
        *self.nodes, self.head = made

    def on(self, host):
        """The words that run one of Slurm's commands on a host."""
        return [*self.hosts.on(host), "env", f"SLURM_CONF={self.hosts.folder}/slurm.conf"]

    def srun(self, *flags):
        return [*self.on(self.head), "srun", f"--chdir={self.hosts.folder}", *flags]


def _configure(slurm):
    folder, head = slurm.hosts.folder, slurm.head
    nodes = "\n".join(f"NodeName={NAMES[n]} NodeAddr={ADDRESSES[n]} CPUs=4" for n in slurm.nodes)
    (folder / "slurm.conf").write_text(
        _SETTINGS.format(head=NAMES[head], address=ADDRESSES[head], folder=folder, nodes=nodes)
    )
    # slurmd doesn't start without a cgroup plugin, but this one needs nothing mounted.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))


def _start(stack, slurm, host, daemons):
    private = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = f"mount -t tmpfs tmpfs /run; {daemons}"
    hosts.hold(stack, script, [*slurm.on(host), *private])


def _wait_for_the_nodes(slurm):
    sinfo = [*slurm.on(slurm.head), "sinfo", "--noheader", "--Node", "--format=%t"]
    limit = time.monotonic() + 90
    while time.monotonic() < limit:
        states = subprocess.run(sinfo, capture_output=True, text=True, timeout=60).stdout.split()
        if states == ["idle"] * len(slurm.nodes):
            return
        time.sleep(0.2)
    logs = "".join(file.read_text() for file in slurm.hosts.folder.glob("*.log"))
    raise AssertionError(f"the nodes are {states}\n{logs}")


@contextlib.contextmanager
def slurm_cluster(nodes):
    if not all(map(shutil.which, _PROGRAMS)) or not any(Path("/usr/lib").glob(_PMIX)):
        pytest.skip("Debian's slurm-wlm, munge and libpmix-dev must be installed")
    with hosts.cluster(nodes + 1) as made, contextlib.ExitStack() as stack:
        slurm = Slurm(made)
        _configure(slurm)
        kinds = ("key", "log", "pid", "seed")
        files = " ".join(f"--{kind}-file={made.folder}/munge.{kind}" for kind in kinds)
        munged = f"munged --force --socket={made.folder}/munge.socket {files}"
        _start(stack, slurm, slurm.head, f"{munged}; slurmctld -c")
        for node in slurm.nodes:
            _start(stack, slurm, node, f"slurmd -N {NAMES[node]}")
        _wait_for_the_nodes(slurm)
        yield slurm
