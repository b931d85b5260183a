"""Two hosts on one machine: each has its own network, host name and /dev/shm.

They are joined by one cable and by nothing else, and vanish with the test process.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

NAMES = ("alpha", "beta")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
CABLE = "cable0"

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
        cases = "".join(f"{a}) set -- {' '.join(self.on(h))};; " for h, a in enumerate(ADDRESSES))
        self.remote_shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift; line=$*\n'
            f'case $host in {cases}*) exit 1;; esac\nexec "$@" sh -c "$line"\n'
        )
        self.remote_shell.chmod(0o700)

    def on(self, host):
        """The words that run a command on host 0 or 1."""
        return ["nsenter", f"-t{self._pids[host]}", "-n", "-u", "-m", f"--wd={self.folder}"]


@contextlib.contextmanager
def two_hosts():
    if reason := _why_not():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, pids = Path(name), []
        for host, host_name in enumerate(NAMES):
            # As on Debian, a host's own name resolves to loopback.
            names = folder / f"{host_name}.hosts"
            other = f"{ADDRESSES[1 - host]} {NAMES[1 - host]}"
            names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host_name}\n{other}\n")
            script = (
                f"echo {host_name} > /proc/sys/kernel/hostname; mount -t tmpfs tmpfs /dev/shm; "
                f"mount --bind {names} /etc/hosts; ip link set lo up; echo up; exec cat"
            )
            holder = subprocess.Popen(
                [*_UNSHARE, "sh", "-ec", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            assert stack.enter_context(holder).stdout.readline() == b"up\n"
            pids.append(holder.pid)
        hosts = Hosts(pids, folder)
        cable = f"ip link add {CABLE} type veth peer name {CABLE} netns {pids[1]}"
        subprocess.run([*hosts.on(0), *cable.split()], check=True)
        for host, address in enumerate(ADDRESSES):
            script = f"ip address add {address}/24 dev {CABLE}; ip link set {CABLE} up"
            subprocess.run([*hosts.on(host), "sh", "-ec", script], check=True)
        yield hosts
