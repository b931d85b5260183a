"""torch.cuda and ProcessGroupNCCL, simulated on host memory, and strict about their rules.

A stream is a thread that runs what it is given, in order and later. `install()` patches torch.
"""

import contextlib
import ctypes
import os
import queue
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

import anycomm_torch

GPUS = 4
NCCL_DTYPES = {torch.int8, torch.uint8, torch.int32, torch.int64}
NCCL_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
KERNELS = {torch.Tensor.copy_, torch.add, torch.mul, torch.minimum, torch.maximum}

contexts = set()
groups = []
streams = {}
host_empty, host_from_dlpack = torch.empty, torch.from_dlpack
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


current = Current()


class Stream:
    def __init__(self, device, handle=None):
        contexts.add(device)
        self.device, self.cuda_stream = device, id(self) if handle is None else handle
        streams[device, self.cuda_stream] = self
        self.jobs = queue.SimpleQueue()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        for job in iter(self.jobs.get, None):
            job()

    def mark(self):
        passed = threading.Event()
        self.jobs.put(passed.set)
        return passed

    def hold(self):
        """Stop here until the event is set."""
        gate = threading.Event()
        self.jobs.put(gate.wait)
        return gate


class Event:
    def record(self, stream):
        self.passed = stream.mark()

    def query(self):
        contexts.add(current.device)
        return self.passed.is_set()

    def wait(self, stream):
        stream.jobs.put(self.passed.wait)


def default_stream(device):
    return streams.get((device, 0)) or Stream(device, 0)


def current_stream(device):
    return current.streams.get(device) or default_stream(device)


def external_stream(handle, device):
    assert handle, "torch gives a new stream for the handle 0"
    return streams[device, handle]


def set_device(index):
    contexts.add(index)
    current.device = index


@contextlib.contextmanager
def device(index):
    before = current.device
    set_device(index)
    try:
        yield
    finally:
        current.device = before


@contextlib.contextmanager
def stream(chosen):
    before, former = current.device, current_stream(chosen.device)
    current.streams[chosen.device] = chosen
    try:
        yield
    finally:
        current.streams[chosen.device] = former
        set_device(before)


def host(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor) if isinstance(tensor, torch.Tensor) else tensor


def device_of(capsule):
    """The type and index in a DLTensor, which follow its data pointer."""
    return (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)


class CudaTensor(torch.Tensor):
    __dlpack_c_exchange_api__ = None
    is_cuda, is_cpu, gpu = True, False, None

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, **options):
        capsule = host(self).__dlpack__()
        device_of(capsule)[:] = self.__dlpack_device__()
        return capsule

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func not in KERNELS:
            return super().__torch_function__(func, types, args, kwargs)
        plain = [host(arg) for arg in args]
        keywords = {key: host(value) for key, value in (kwargs or {}).items()}
        on = current_stream(cls.gpu)
        on.jobs.put(torch.inference_mode()(lambda: func(*plain, **keywords)))
        if not all(isinstance(arg, cls) for arg in args):  # a copy to or from the host
            on.mark().wait()
        return args[0]


def on_gpu(tensor, index):
    contexts.add(index)
    assert CudaTensor.gpu in (None, index), "a rank keeps to one GPU"
    CudaTensor.gpu = index
    return tensor.as_subclass(CudaTensor)


def empty(*shape, device="cpu", **options):
    tensor, place = host_empty(*shape, **options), torch.device(device)
    if place.type == "cpu":
        return tensor
    tensor.reshape(-1).view(torch.uint8).fill_(0x5A)
    return on_gpu(tensor, place.index)


def from_dlpack(capsule):
    kind, index = device_of(capsule)
    assert kind == 2
    device_of(capsule)[:] = 1, 0
    return on_gpu(host_from_dlpack(capsule), index)


class ProcessGroupNCCL:
    """Gloo moves the bytes, on the streams' threads."""

    class Options:
        __slots__ = ("_timeout", "config")

        def __init__(self):
            self._timeout, self.config = timedelta(minutes=10), SimpleNamespace(blocking=None)

    def __init__(self, store, rank, size, options):
        assert options._timeout > timedelta(days=365) and options.config.blocking == 1
        for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "BLOCKING_WAIT"):
            assert os.environ.get(f"TORCH_NCCL_{name}") == "0", name
        self.store = dist.PrefixStore("", store)  # so that it is called from C++
        self.index, self.count = rank, size
        self.state, self.error = "lazy", ErrorType.SUCCESS
        self.bound_device_id = self.batch = self.last = None
        groups.append(self)

    def eager_connect_single_device(self, device):
        assert device == self.bound_device_id
        if self.index == 0:
            unique = f"{os.getpid()}-{len(groups)}".ljust(128)
            self.store.set("0", unique)
        else:
            unique = self.store.get("0").decode()
        self.stream, self.state = Stream(device.index), "connected"
        store = dist.FileStore(f"{os.environ['CUDA_DOUBLE_FOLDER']}/{unique.strip()}", self.count)
        self.gloo = dist.ProcessGroupGloo(store, self.index, self.count, timedelta(seconds=120))

    def checked(self, *tensors):
        assert self.state == "connected", self.state
        for tensor in tensors:
            assert tensor.is_cuda and tensor.is_contiguous() and tensor.numel()
            assert tensor.dtype in NCCL_DTYPES and tensor.gpu == self.bound_device_id.index
        return [host(tensor) for tensor in tensors]

    def launch(self, on, kernel):
        before = self.last  # a communicator's kernels run in the order launched

        def job():
            if before:
                before.wait()
            time.sleep(0.001)  # lets whatever didn't wait for it go first
            try:
                kernel()
            except RuntimeError:
                self.error = ErrorType.COMM_ERROR

        on.jobs.put(job)
        self.last = on.mark()

    def collective(self, opts, kernel):
        assert not opts.asyncOp and self.batch is None
        self.launch(current_stream(self.stream.device), kernel)

    def total(self, x, opts):
        self.gloo.allreduce([result := x.clone()], opts.reduceOp).wait()
        return result

    def allreduce(self, tensors, opts):
        (x,) = self.checked(*tensors)
        self.collective(opts, lambda: x.copy_(self.total(x, opts)))

    def reduce(self, tensors, opts):
        (x,) = self.checked(*tensors)
        out = x if self.index == opts.rootRank else host_empty(x.shape, dtype=x.dtype)
        self.collective(opts, lambda: out.copy_(self.total(x, opts)))

    def broadcast(self, tensors, opts):
        (x,) = self.checked(*tensors)
        self.collective(opts, lambda: self.gloo.broadcast(x, opts.rootRank).wait())

    def _allgather_base(self, output, input, opts):
        out, x = self.checked(output, input)
        assert out.dtype == x.dtype and out.numel() == self.count * x.numel()
        self.collective(opts, lambda: self.gloo._allgather_base(out, x.clone()).wait())

    def _reduce_scatter_base(self, output, input, opts):
        out, x = self.checked(output, input)
        assert out.dtype == x.dtype and x.numel() == self.count * out.numel()
        self.collective(opts, lambda: out.copy_(self.total(x, opts).chunk(self.count)[self.index]))

    def _start_coalescing(self):
        assert self.batch is None
        self.batch = []

    def message(self, start, tensors, peer):
        assert self.batch is not None, "outside a batch, a send waits for its receive"
        assert peer != self.index
        self.batch.append((start, self.checked(*tensors), peer))

    def send(self, tensors, dstRank, tag):
        self.message(self.gloo.send, tensors, dstRank)

    def recv(self, tensors, srcRank, tag):
        self.message(self.gloo.recv, tensors, srcRank)

    def _end_coalescing(self):
        batch, self.batch = self.batch, None
        if not batch:
            return None
        assert current.device == self.stream.device, "it would make a context on the current GPU"
        self.stream.jobs.put(current_stream(current.device).mark().wait)

        def kernel():
            for work in [start(tensors, peer, 0) for start, tensors, peer in batch]:
                work.wait()

        self.launch(self.stream, kernel)
        end = self.last
        return SimpleNamespace(wait=lambda: current_stream(self.stream.device).jobs.put(end.wait))

    def get_error(self):
        return self.error

    def shutdown(self):
        assert self.state == "connected" and (self.last is None or self.last.is_set())
        self.state, self.gloo = "shut down", None

    def abort(self):
        self.state = "aborted"
        for peer in set(range(self.count)) - {self.index}:
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.ones(1)], peer, 9).wait(timedelta(milliseconds=1))
        if self.last:
            self.last.wait()  # as ncclCommAbort does, even behind another kernel that is stuck


def install():
    anycomm_torch.nccl_unavailable = lambda: None
    torch.empty, torch.from_dlpack, dist.ProcessGroupNCCL = empty, from_dlpack, ProcessGroupNCCL
    for function in (Stream, Event, default_stream, current_stream, set_device, device, stream):
        setattr(torch.cuda, function.__name__, function)
    torch.cuda.ExternalStream = external_stream
    torch.cuda.device_count = lambda: GPUS
    torch.cuda.current_device = lambda: current.device
