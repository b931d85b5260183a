import ctypes
import os
import platform
import re
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks
from anycomm._dtypes import numpy_dtype

ROOT = ranks.TESTS.parent
SOURCE = ROOT / "plugins/shm/anycomm_shm"


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    program = tmp_path_factory.mktemp("stress") / "stress"
    sources = sorted(SOURCE.glob("[!_]*.c"))
    flags = ["-O1", "-g", "-D_GNU_SOURCE", "-fsanitize=address,undefined"]
    flags += ["-fno-sanitize-recover=all", f"-I{SOURCE}", f"-I{ROOT / 'include'}"]
    built = ranks.command(
        ["cc", *flags, Path(__file__).with_name("stress.c"), *sources, "-o", program]
    )
    assert built.returncode == 0, built.stderr
    return program


@pytest.mark.parametrize("rounds", [250, pytest.param(6000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("single_copy", [0, 1])
@pytest.mark.parametrize("size", [2, 5])
def test_the_transport_under_sanitizers(stress, size, single_copy, rounds):
    result = ranks.command([stress, size, rounds, single_copy], deadline=500)
    assert (result.returncode, result.stdout) == (0, "every byte was right\n"), result.stderr


def forbid_single_copy():
    """A seccomp filter, as a container runtime would set."""
    calls = {"x86_64": (310, 311), "aarch64": (270, 271)}[platform.machine()]
    load_number, jump_if, finish, allow, deny = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50001
    steps = [(load_number, 0, 0, 0), (jump_if, 2, 0, calls[0]), (jump_if, 1, 0, calls[1])]
    steps += [(finish, 0, 0, allow), (finish, 0, 0, deny)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1


def move_much(backend, megabytes=96):
    """Gives the shared memory that it took, in MiB."""
    forbid_single_copy()
    with anycomm.init(backend) as comm:
        x = np.arange(megabytes << 18, dtype="int32") + comm.rank
        rows = comm.all_gather(x)
        assert np.array_equal(rows[1 - comm.rank], x + 1 - 2 * comm.rank)
        comm.exchange([(x, 1 - comm.rank)], [(rows[comm.rank], 1 - comm.rank)])
        assert np.array_equal(rows[0], rows[1])
        assert np.array_equal(comm.all_reduce(rows[0]), 2 * x + 1 - 2 * comm.rank)
        return int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)
def test_large_messages_work_as_in_a_container(backend):
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    small = ["unshare", "--mount", "sh", "-c", script, "sh"]
    allowed = shutil.which("unshare") and ranks.command([*small, "true"]).returncode == 0
    taken = ranks.values(move_much, 2, backend, within=small if allowed else ())
    assert sum(taken) < (8 if backend == "shm" else 64)


def mappings_then_die():
    before = set(os.listdir("/dev/shm"))
    comm = anycomm.init("shm")
    comm.all_gather(np.ones(5000))
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if "rw-s" in line]
    assert shared and all(line.endswith("/memfd:anycomm (deleted)") for line in shared)
    assert not any("anycomm" in name for name in set(os.listdir("/dev/shm")) - before)
    comm.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_its_memory_has_no_name_to_leave_behind():
    assert [outcome.status for outcome in ranks.run(mappings_then_die, 2)] == [-9, -9]


def reduce_every_half():
    with anycomm.init("shm") as comm, np.errstate(all="ignore"):
        for dtype in map(numpy_dtype, ("float16", "bfloat16")):
            bits = np.arange(1 << 16, dtype="uint16")
            inputs = [bits.view(dtype), np.random.default_rng(0).permutation(bits).view(dtype)]
            for op, ufunc in (("sum", np.add), ("prod", np.multiply)):
                expected = ufunc(*(x.astype("float32") for x in inputs)).astype(dtype)
                whole = comm.all_reduce(inputs[comm.rank].copy(), op)
                # Fewer elements than a vector takes the portable conversions.
                short = inputs[comm.rank].copy()
                for start in range(0, len(short), 7):
                    comm.all_reduce(short[start : start + 7], op)
                for result in (whole, short):
                    np.testing.assert_array_equal(result.astype("f4"), expected.astype("f4"))
    return True


def test_16_bit_floats_round_as_numpy_does():
    assert all(ranks.values(reduce_every_half, 2))


def at_offset(nbytes, offset):
    """Zeroed bytes that start this far into a page, and the memory around them."""
    whole = np.zeros(nbytes + 3 * 4096, "uint8")
    start = -whole.ctypes.data % 4096 + 4096 + offset
    return whole[start : start + nbytes], whole


def copy_just_apart():
    with anycomm.init("shm") as comm:
        peer = 1 - comm.rank
        for nbytes in (5000, 70_001, 300_003, 9 << 20):
            data = [
                np.random.default_rng(rank).integers(1, 256, nbytes, "uint8") for rank in (0, 1)
            ]
            for offset in (0, 1, 16, 31, 32):
                x, _ = at_offset(nbytes, 0)
                x[:] = data[comm.rank]
                rows, around = at_offset(2 * nbytes, offset)
                comm.all_gather(x, out=rows)
                assert np.array_equal(rows, np.concatenate(data))
                assert np.count_nonzero(around) == 2 * nbytes
                got, around = at_offset(nbytes, offset)
                for sender in (0, 1):
                    comm.send(x, peer) if sender == comm.rank else comm.recv(got, peer)
                assert np.array_equal(got, data[peer]) and np.count_nonzero(around) == nbytes
    return True


def test_buffers_that_are_just_apart_within_a_page():
    assert all(ranks.values(copy_just_apart, 2))
