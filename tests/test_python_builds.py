"""The source keeps to what every build of Python has. `make check-install` tries a real one."""

import os
import re
import sys

import pytest

import anycomm
import python_builds
from anycomm._runtime import memfd

# conda-forge and uv build against glibc 2.17 and old kernel headers, which lack these, or give
# them another value.
DEPENDS_ON_THE_BUILD = re.compile(
    r"""
    os\.(memfd_create|MFD_\w+|pidfd_\w+|P_PIDFD|PIDFD_\w+|copy_file_range|getrandom|RWF_\w+|statx)
    | signal\.pidfd_send_signal | select\.EPOLLEXCLUSIVE | mmap\.MADV_FREE
    | socket\.(SOMAXCONN|SO_INCOMING_\w+|TCP_NOTSENT_LOWAT|IPPROTO_MPTCP|IPV6_(DONTFRAG|\w*PATHMTU))
    | fcntl\.F_(\w*SEAL\w*|OFD_\w+)
    """,
    re.VERBOSE,
)


def test_the_audit_sees_both_ways_to_use_a_name():
    text = "from os import (\n    getpid,\n    memfd_create as make,\n)\nx = socket.SOMAXCONN\n"
    assert python_builds.names_in(text) == {"os.getpid", "os.memfd_create", "socket.SOMAXCONN"}


def test_no_name_depends_on_the_build():
    used = python_builds.used()
    assert "os.getpid" in used
    assert not {name: file for name, file in used.items() if DEPENDS_ON_THE_BUILD.fullmatch(name)}
    assert not python_builds.missing()


def test_running_without_the_gil_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(anycomm.CommError, match="needs the GIL"):
        anycomm.init("shm")


def test_a_memory_file_has_no_name_and_is_not_inherited():
    with open(memfd.create(b"label"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:label (deleted)"
        assert not os.get_inheritable(file.fileno())
