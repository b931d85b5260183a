"""Backends that each have one deliberate fault. Load them with `--plugin broken_backends`.

They pass everything else on to shm, as `sound` does with all of it.
"""

import ctypes
import os
import threading
import time

import numpy as np

from anycomm._dtypes import numpy_dtype
from anycomm.plugin import Backend, BackendInfo, Buffer, hookimpl
from anycomm_shm._backend import ShmBackend

BACKENDS = {}
CAUGHT_BY = {}


def backend(caught_by):
    """`caught_by` matches the id of the first case that must fail."""

    def add(cls):
        name = "".join(f"-{c.lower()}" if c.isupper() else c for c in cls.__name__)[1:]
        BACKENDS[name] = cls
        if caught_by:
            CAUGHT_BY[name] = caught_by
        return cls

    return add


@hookimpl
def anycomm_backends():
    return [BackendInfo(name, 1, lambda cls=cls: cls) for name, cls in BACKENDS.items()]


def data(buffer):
    return np.frombuffer(buffer, numpy_dtype(buffer.dtype))


def copy_of(buffer):
    array = data(buffer).copy()
    return Buffer(array.ctypes.data, array.nbytes, owner=array, dtype=buffer.dtype)


class Then:
    """A handle that runs `action` once another is done."""

    def __init__(self, handle, action):
        self.handle, self.action = handle, action

    def done(self):
        if self.handle is not None and not self.handle.done():
            return False
        self.action()
        return True


@backend(None)
class Sound(Backend):
    """Makes a native call, through shm's, for each operation that a subclass defines."""

    def __init__(self, rank, size, device, bootstrap):
        super().__init__(rank, size, device, bootstrap)
        self.shm = ShmBackend(rank, size, device, bootstrap)

    def post(self, sends, recvs, stream):
        return self.shm.post(sends, recvs, stream)

    def supports(self, op, dtype, reduction, nbytes):
        overridden = getattr(type(self), op) is not getattr(Backend, op)
        return overridden and self.shm.supports(op, dtype, reduction, nbytes)

    def close(self):
        self.shm.close()

    def abort(self):
        self.shm.abort()


class GatherHook(Sound):
    """Hands the result of each all_gather to `corrupt`."""

    def all_gather(self, x, out, stream, block):
        work = self.shm.all_gather(x, out, stream, False)
        return Then(work, lambda: self.corrupt(data(x), data(out), block))


class ReductionHook(Sound):
    """Hands the result of each all_reduce, and this rank's input, to `corrupt`."""

    def all_reduce(self, x, out, reduction, stream, block):
        mine = data(x).copy()
        work = self.shm.all_reduce(x, out, reduction, stream, False)
        return Then(work, lambda: self.corrupt(mine, data(out), reduction))


@backend("move.values.gather")
class SwapsRanks(Sound):
    def gather(self, x, out, root, stream, block):
        def swap():
            if out is not None:
                rows = data(out).reshape(self.size, -1)
                rows[[0, 1]] = rows[[1, 0]]

        return Then(self.shm.gather(x, out, root, stream, False), swap)


@backend("move.values.broadcast")
class IgnoresRoot(Sound):
    def broadcast(self, x, root, stream, block):
        return self.shm.broadcast(x, 0, stream, False)


@backend("move.values.scatter")
class ScattersFirstRow(Sound):
    def scatter(self, x, out, root, stream, block):
        if x is not None:
            x = copy_of(x)
            rows = data(x).reshape(self.size, -1)
            rows[:] = rows[0]
        return Then(self.shm.scatter(x, out, root, stream, False), lambda: x)


@backend("unchecked.barrier")
class BarrierReturns(Sound):
    def barrier(self, stream, block):
        return None


@backend("message.reuse.send")
class ReadsLate(Sound):
    """Calls a send complete, and leaves a thread to read it later, as a network card might.

    It does so at one length only, as shm takes one thread at a time.
    """

    def post(self, sends, recvs, stream):
        if recvs or len(sends) != 1 or sends[0][0].nbytes != 200 << 10:
            return self.shm.post(sends, recvs, stream)
        threading.Thread(target=self.send, args=(sends,), daemon=True).start()
        return None

    def send(self, sends):
        original, limit = data(sends[0][0]).copy(), time.monotonic() + 5
        while np.array_equal(data(sends[0][0]), original) and time.monotonic() < limit:
            time.sleep(0.005)
        work = self.shm.post(sends, [], 0)
        while work is not None and not work.done():
            time.sleep(0.001)


@backend("message.order")
class ReordersMessages(Sound):
    def post(self, sends, recvs, stream):
        if len(sends) > 1 and sends[0][1] == sends[1][1]:
            (a, _), (b, _), *rest = sends
            if a.nbytes == b.nbytes:
                sends = [sends[1], sends[0], *rest]
        return self.shm.post(sends, recvs, stream)


@backend("basics.*")
class DropsLastByte(Sound):
    def post(self, sends, recvs, stream):
        before = [data(buffer)[-1] for buffer, _ in recvs]

        def restore():
            for (buffer, _), byte in zip(recvs, before, strict=True):
                data(buffer)[-1] = byte

        return Then(self.shm.post(sends, recvs, stream), restore)


@backend("basics.second_init")
class WritesPastEnd(GatherHook):
    def corrupt(self, x, out, block):
        if x.nbytes == 60:  # only the suite's own guarded arrays, so that the heap survives
            ctypes.memset(out.ctypes.data + out.nbytes, 0, 1)


@backend("basics.second_init")
class WritesBeforeStart(GatherHook):
    def corrupt(self, x, out, block):
        if x.nbytes == 60:
            ctypes.memset(out.ctypes.data - 1, 0, 1)


@backend("reduce.values.reduce")
class ModifiesInput(Sound):
    """Uses the inputs of the other ranks as scratch, as Gloo does."""

    def reduce(self, x, out, reduction, root, stream, block):
        work = self.shm.reduce(x, out, reduction, root, stream, False)
        return Then(work, lambda: out is None and data(x).fill(0))


@backend("reduce.dtype.float16")
class WrongFloat16(Sound):
    def all_reduce(self, x, out, reduction, stream, block):
        if x.dtype == "float16" and reduction == "sum":
            x, out = x.view("uint16"), out.view("uint16")
        return self.shm.all_reduce(x, out, reduction, stream, False)


@backend("reduce.dtype.float64")
class LosesPrecision(ReductionHook):
    def corrupt(self, mine, out, reduction):
        if out.dtype == np.float64 and reduction == "sum":
            out[:] = out.astype(np.float32)


@backend("reduce.dtype.int8")
class Saturates(ReductionHook):
    def corrupt(self, mine, out, reduction):
        if out.dtype == np.int8 and reduction == "sum":
            out[(mine > 64) & (out < -64)] = 127


@backend("reduce.dtype.uint32")
class ComparesSigned(Sound):
    def all_reduce(self, x, out, reduction, stream, block):
        if x.dtype == "uint32":
            x, out = x.view("int32"), out.view("int32")
        return self.shm.all_reduce(x, out, reduction, stream, False)


@backend("reduce.dtype.int8")
class MaxStartsAtZero(ReductionHook):
    def corrupt(self, mine, out, reduction):
        if reduction == "max":
            out[out < 0] = 0


@backend("reduce.same_bits.float32")
class RanksRoundDifferently(ReductionHook):
    """One unit in the last place of one element: well within the bound."""

    def corrupt(self, mine, out, reduction):
        if out.dtype == np.float32 and out.size > 10_000 and self.rank == 1:
            index = np.abs(out).argmin()
            out[index] = np.nextafter(out[index], np.float32(9))


@backend("out.*")
class BreaksInPlace(Sound):
    def reduce_scatter(self, x, out, reduction, stream, block):
        if x.address <= out.address < x.address + x.nbytes:
            data(out).fill(0)
        return self.shm.reduce_scatter(x, out, reduction, stream, False)


@backend("size.collective.all_gather")
class CorruptsLarge(GatherHook):
    def corrupt(self, x, out, block):
        if x.nbytes > 1 << 20:
            out[1 << 20] ^= 1


@backend("size.message")
class CorruptsAtBoundary(Sound):
    def post(self, sends, recvs, stream):
        def corrupt():
            for buffer, _ in recvs:
                if buffer.nbytes == 65536:
                    data(buffer)[-1] ^= 0x80

        return Then(self.shm.post(sends, recvs, stream), corrupt)


@backend("basics.second_init")
class CorruptsOddWorlds(GatherHook):
    def corrupt(self, x, out, block):
        if self.size % 2:
            out[-1] ^= 1


@backend("split.calls.*")
class CorruptsSubgroups(GatherHook):
    child = False

    def split(self, color, rank, size, bootstrap):
        channel = super().split(color, rank, size, bootstrap)
        if channel is not None:
            channel.child = True
        return channel

    def corrupt(self, x, out, block):
        if self.child and x.nbytes == 60:
            out[-1] ^= 1


@backend("*")
class CorruptsNonBlocking(GatherHook):
    def corrupt(self, x, out, block):
        if not block and x.nbytes > 100_000:
            out[0] ^= 1


@backend("move.values.all_to_all")
class Raises(Sound):
    def all_to_all(self, x, out, stream, block):
        if self.rank == 1:
            raise OSError("the link is down")
        return self.shm.all_to_all(x, out, stream, False)


@backend("*")
class FailsToClose(Sound):
    def close(self):
        raise OSError("the device is busy")


@backend("basics.attributes")
class FailsToStart(Sound):
    def __init__(self, rank, size, device, bootstrap):
        super().__init__(rank, size, device, bootstrap)
        raise OSError("no such device")


class FailsInScatter(Sound):
    """`fail` runs on rank 1. These need a run with a short timeout, and end their ranks."""

    def scatter(self, x, out, root, stream, block):
        if self.rank == 1:
            self.fail()
        return self.shm.scatter(x, out, root, stream, False)


@backend(None)
class Hangs(FailsInScatter):
    def fail(self):
        ctypes.PyDLL(None).sleep(600)  # holds the GIL, so that nothing in the process can help


@backend(None)
class Segfaults(FailsInScatter):
    def fail(self):
        ctypes.string_at(8)


@backend(None)
class Exits(FailsInScatter):
    def fail(self):
        os._exit(255)


@backend(None)
class CrashesAtStart(Sound):
    def __init__(self, rank, size, device, bootstrap):
        os._exit(3)


@backend(None)
class NeverFinishes(Sound):
    def scatter(self, x, out, root, stream, block):
        return self

    def done(self):
        return False
