"""cupy-nccl, with one deliberate fault each. Load them with `--plugin broken_stream_backends`."""

import ctypes
import threading
import time

import cupy

from anycomm.plugin import BackendInfo, hookimpl
from anycomm_cupy._nccl import CupyNccl


class UsesCallersStream(CupyNccl):
    def all_gather(self, x, out, stream, block):
        return super().all_gather(x, out, cupy.cuda.get_current_stream().ptr, block)


class UsesOwnStream(CupyNccl):
    """Later work waits for the call, but the call doesn't wait for earlier work."""

    def all_gather(self, x, out, stream, block):
        own = self.__dict__.setdefault("own", cupy.cuda.Stream(non_blocking=True))
        handle = super().all_gather(x, out, own.ptr, block)
        while handle is not None and not handle.wait(1):
            pass
        event = own.record()
        cupy.cuda.runtime.streamWaitEvent(stream, event.ptr)


class KeepsArrays(CupyNccl):
    def all_gather(self, x, out, stream, block):
        self.__dict__.setdefault("kept", []).append((x, out))
        return super().all_gather(x, out, stream, block)


class QueriesItsStream(CupyNccl):
    def all_gather(self, x, out, stream, block):
        event = cupy.cuda.Event()
        cupy.cuda.runtime.eventRecord(event.ptr, stream)
        cupy.cuda.runtime.eventQuery(event.ptr)
        return super().all_gather(x, out, stream, block)


class PollsFromAThread(CupyNccl):
    """In the global capture mode, which is a new thread's."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.open = True
        threading.Thread(target=self.poll, args=(cupy.cuda.Event(),), daemon=True).start()

    def poll(self, event):
        while self.open:
            ctypes.CDLL("libcuda.so.1").cuEventQuery(ctypes.c_void_p(event.ptr))
            time.sleep(0.05)

    def close(self):
        self.open = False
        super().close()

    def abort(self):
        self.open = False
        super().abort()


@hookimpl
def anycomm_backends():
    return [
        BackendInfo(cls.__name__.lower(), 1, lambda cls=cls: cls, memory=("cuda",))
        for cls in CupyNccl.__subclasses__()
    ]
