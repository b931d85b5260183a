"""Hosts on one machine: each has its own network, host name and /dev/shm.

Two are joined by one cable, and more by a switch. Nothing else reaches them, and they vanish with
the process that made them.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from anycomm._launch import spawn
from launched import python

NAMES = ("alpha", "beta", "gamma", "delta", "epsilon", "zeta")
ADDRESSES = tuple(f"10.77.0.{number}" for number in range(1, len(NAMES) + 1))
CABLE = "cable0"
PORT = 29500

_UNSHARE = ["unshare", "--net", "--uts", "--mount"]


def _why_not():
    if os.geteuid() != 0:
        return "making network namespaces needs root"
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"{' and '.join(missing)} must be installed to make network namespaces"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "this container may not make namespaces"
    return None


class Hosts:
    def __init__(self, pids, folder):
        self._pids = pids
        self.folder = folder
        # What mpirun takes for ssh.
        self.remote_shell = folder / "remote-shell"
        cases = "".join(f"{ADDRESSES[h]}) set -- {' '.join(self.on(h))};; " for h in self)
        self.remote_shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift; line=$*\n'
            f'case $host in {cases}*) exit 1;; esac\nexec "$@" sh -c "$line"\n'
        )
        self.remote_shell.chmod(0o700)

    def __iter__(self):
        return iter(range(len(self._pids)))

    def on(self, host):
        """The words that run a command on a host, given by its number."""
        return ["nsenter", f"-t{self._pids[host]}", "-n", "-u", "-m", f"--wd={self.folder}"]

    def shell(self, host, script):
        command = [*self.on(host), "sh", "-ec", script]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def shape(self, host, rate):
        """Limit what a host sends to a rate such as "1gbit"; None lifts the limit."""
        kind = "pfifo limit 1000" if rate is None else f"tbf rate {rate} burst 256kb latency 100ms"
        self.shell(host, f"tc qdisc replace dev {CABLE} root {kind}")

    def sent_bytes(self, host):
        """All that has left a host so far, with its headers."""
        (link,) = json.loads(self.shell(host, f"ip -json -statistics link show {CABLE}"))
        return link["stats64"]["tx"]["bytes"]

    def plain(self, places, address=NAMES[0], **extra):
        """The command of each rank, one for each entry of `places`, on that host."""
        job = {"WORLD_SIZE": len(places), "MASTER_ADDR": address, "MASTER_PORT": PORT, **extra}
        return [[*self.on(host), *python(RANK=rank, **job)] for rank, host in enumerate(places)]

    def mpirun(self, places, yielding=True):
        """The same job as one command of Open MPI's."""
        file = self.folder / f"places-{'-'.join(map(str, places))}"
        file.write_text("".join(f"{ADDRESSES[host]}\n" for host in places))
        flags = ["--allow-run-as-root", "--bind-to", "none", "-n", len(places)]
        flags += ["--prtemca", "plm_ssh_agent", self.remote_shell]
        flags += ["--mca", "mpi_yield_when_idle", int(yielding)]
        flags += ["--hostfile", file, "--map-by", "seq:oversubscribe"]
        return [[*self.on(0), spawn.find_mpirun(), *flags, sys.executable]]

    def job(self, backend, places):
        """The commands that start a job for this backend."""
        return self.mpirun(places) if backend == "mpi" else self.plain(places)


def hold(stack, script, unshare=_UNSHARE):
    """The process that runs a script in a new set of namespaces, and keeps them alive."""
    holder = subprocess.Popen(
        [*unshare, "sh", "-ec", f"{script}; echo up; read -r _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert stack.enter_context(holder).stdout.readline() == b"up\n"
    return holder.pid


def _start_host(stack, folder, host, count):
    # As on Debian, a host's own name resolves to loopback.
    lines = [f"{'127.0.1.1' if h == host else ADDRESSES[h]} {NAMES[h]}\n" for h in range(count)]
    names = folder / f"{NAMES[host]}.hosts"
    names.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    return hold(
        stack,
        f"echo {NAMES[host]} > /proc/sys/kernel/hostname; mount -t tmpfs tmpfs /dev/shm; "
        f"mount --bind {names} /etc/hosts; ip link set lo up",
    )


@contextlib.contextmanager
def cluster(count=2):
    if reason := _why_not():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        pids = [_start_host(stack, folder, host, count) for host in range(count)]
        hosts = Hosts(pids, folder)
        if count == 2:
            hosts.shell(0, f"ip link add {CABLE} type veth peer name {CABLE} netns {pids[1]}")
        else:
            ports = "".join(
                f"; ip link add port{host} up master switch type veth peer name {CABLE} netns {pid}"
                for host, pid in enumerate(pids)
            )
            hold(stack, f"ip link add switch up type bridge{ports}")
        for host in hosts:
            address = f"{ADDRESSES[host]}/24"
            hosts.shell(host, f"ip address add {address} dev {CABLE}; ip link set {CABLE} up")
        yield hosts
