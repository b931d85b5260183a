"""Importing this gives Paddle's CPU build the CUDA bindings that it lacks, on the GPU stand-in.

Paddle's GPU tensors, streams and allocator are doubled, and do what Paddle's C++ does with CUDA.
So is ProcessGroupNCCL, as far as baselines and `adopt` use it. The NCCL channel, the store, the
tensors that wrap buffers and `paddle.distributed` are the real ones.
"""

import ctypes
from types import SimpleNamespace

import cupy
import numpy as np
from cupy.cuda import nccl, runtime

import standin
from anycomm._arrays import adapter_named
from anycomm._dtypes import numpy_dtype
from anycomm.plugin import Buffer, Device
from anycomm_paddle import _availability
from anycomm_paddle._library import core, paddle

# ToNCCLDataType and ToNCCLRedType, with nccl.h's numbers.
TYPES = {"INT8": 0, "UINT8": 1, "INT32": 2, "INT64": 4}
TYPES |= {"FLOAT16": 6, "FLOAT32": 7, "FLOAT64": 8, "BFLOAT16": 9}
OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "AVG": 4}

state = SimpleNamespace(place=paddle.CPUPlace(), streams={}, gids=set(), nccl_loaded=False)
real = SimpleNamespace(empty=core.eager.ops.empty, copy=paddle.Tensor.copy_)


class CUDAPlace:
    def __init__(self, index):
        self.index = index

    def is_gpu_place(self):
        return True

    def get_device_id(self):
        return self.index


class CUDAStream:
    def __init__(self, device, handle):
        self.device, self.cuda_stream = device, handle


def get_current_stream(device):
    if device not in state.streams:  # Paddle makes its default stream, a blocking one
        runtime.setDevice(device)
        state.streams[device] = CUDAStream(device, runtime.streamCreate())
    return state.streams[device]


def set_current_stream(stream):
    state.streams[stream.device] = stream


def synchronize(device=None):
    """Unlike `Tensor.numpy`, it keeps the GIL."""
    assert not standin.synchronize(hold_gil=True)


def nccl_version():
    state.nccl_loaded = True
    return nccl.get_version()


class DeviceTensor(paddle.Tensor):
    """The CPU build can hold device memory, but can't allocate or export it."""

    __dlpack_c_exchange_api__ = __c_dlpack_exchange_api__ = None

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**{**options, "stream": -1})

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def detach(self):
        return device_tensor(self.array)


def device_tensor(array):
    device = f"cuda:{array.device.id}"
    memory = Buffer(16 << 8, 1 << 62, owner=None, dtype=array.dtype.name, device=device)
    start = max(array.data.ptr - memory.address, 0) // array.itemsize
    dense = core.from_dlpack(memory.__dlpack__())._slice(start, start + max(array.size, 1))
    dense._set_dims(list(array.shape))
    tensor = DeviceTensor(dense, dense._place())
    tensor.array = array
    return tensor


def allocating(place):
    """Paddle's allocator ties memory to Paddle's current stream."""
    runtime.setDevice(place.index)
    return adapter_named("cupy").using(
        Device(f"cuda:{place.index}"), get_current_stream(place.index).cuda_stream
    )


def empty(shape, dtype, place):
    if not isinstance(place, CUDAPlace):
        return real.empty(shape, dtype, place)
    with allocating(place):
        return device_tensor(cupy.ndarray(shape, numpy_dtype(dtype.name.lower())))


def view_dtype(tensor, dtype, view=core.eager.ops.view_dtype):
    if not isinstance(tensor, DeviceTensor):
        return view(tensor, dtype)
    return device_tensor(tensor.array.view(dtype.name.lower()))


def copy_(dst, src, blocking):
    gpus = [tensor.place.gpu_device_id() for tensor in (dst, src) if tensor.place.is_gpu_place()]
    if not gpus:
        return real.copy(dst, src, blocking)
    assert dst.dtype == src.dtype and dst.shape == src.shape
    stream = 0 if blocking else get_current_stream(gpus[0]).cuda_stream
    nbytes = src.size * src.element_size()
    runtime.memcpyAsync(dst.data_ptr(), src.data_ptr(), nbytes, runtime.memcpyDefault, stream)
    return dst


def no_kernel(operation):
    def call(x, y):
        if x.place.is_gpu_place():
            raise RuntimeError("(NotFound) the stand-in runs no kernels")
        return operation(x, y)

    return call


class Task:
    def wait(self):
        return True


class ProcessGroupNCCL:
    @classmethod
    def create(cls, store, rank, world_size, group_id=0, timeout=1800000, nccl_comm_init_option=0):
        assert isinstance(store, core.Store) and isinstance(timeout, int)
        assert 0 < group_id < 2**31 and group_id not in state.gids, "an id is used once"
        state.gids.add(group_id)
        group = cls()
        group.store, group.rank, group.size, group.gid = store, rank, world_size, group_id
        group.comm, group.coalescing = None, False
        return group

    def name(self):
        return "NCCL"

    def eager_connect(self):
        key = f"NCCLCommContext/nccl_ids/{self.gid}/0"
        if self.rank == 0:
            self.store.set(key, nccl.get_unique_id().hex())
        self.device = runtime.getDevice()
        unique = bytes.fromhex(self.store.get(key).decode())
        self.comm = nccl.NcclCommunicator(self.size, unique, self.rank)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.comm))  # Paddle never destroys it

    def _start_coalescing(self):
        assert not self.coalescing, "Coalescing is on, please call EndCoalesce."
        self.coalescing = True
        nccl.groupStart()

    def _end_coalescing(self, tasks=None):
        self.coalescing = False
        nccl.groupEnd()

    def _enqueue(self, function, tensors, count, *rest):
        assert self.comm is not None, "connecting now would wait for every rank"
        for tensor in tensors:
            assert tensor.place.is_gpu_place() and tensor.place.gpu_device_id() == self.device
            assert tensor.is_contiguous() and tensor.dtype == tensors[0].dtype
        pointers = [tensor.data_ptr() for tensor in tensors]
        stream = get_current_stream(self.device).cuda_stream
        getattr(self.comm, function)(*pointers, count, TYPES[tensors[0].dtype.name], *rest, stream)
        return Task()

    def _message(self, function, tensor, peer):
        assert self.coalescing, "an unbatched message uses a communicator of the pair's own"
        return self._enqueue(function, [tensor], tensor.size, peer)

    def all_gather_into_tensor_on_calc_stream(self, out, x):
        assert out.size == x.size * self.size
        return self._enqueue("allGather", [x, out], x.size)

    def all_reduce_on_calc_stream(self, tensor, op):
        return self._enqueue("allReduce", [tensor, tensor], tensor.size, OPS[op.name])

    # Paddle runs these on the group's stream, between waits for the current one.

    def send(self, tensor, dst, sync_op):
        return self._message("send", tensor, dst)

    def recv(self, tensor, src, sync_op):
        return self._message("recv", tensor, src)

    def all_gather_into_tensor(self, out, x, sync_op):
        return self.all_gather_into_tensor_on_calc_stream(out, x)


def to_tensor(data, place=None, convert=paddle.to_tensor, **options):
    if not isinstance(place, CUDAPlace):
        return convert(data, place=place, **options)
    with allocating(place):
        return device_tensor(cupy.asarray(np.asarray(data)))


def numpy(tensor):
    """Paddle copies on the legacy stream, which waits for the blocking ones."""
    return tensor.array.get(stream=cupy.cuda.Stream.null)


DeviceTensor.numpy = numpy
core.ProcessGroupNCCL, core.nccl_version = ProcessGroupNCCL, nccl_version
paddle.device.synchronize = synchronize
core._get_current_stream, core._set_current_stream = get_current_stream, set_current_stream
core._get_stream_from_external = lambda handle, device: CUDAStream(device, handle)
core._get_legacy_default_stream = lambda device: CUDAStream(device, 0)
core.get_cuda_device_count = runtime.getDeviceCount
core.set_cuda_current_device_id = runtime.setDevice
core.eager.ops.empty, core.eager.ops.view_dtype = empty, view_dtype
for kernel in ("add", "multiply", "minimum", "maximum"):
    setattr(core.eager.ops, kernel, no_kernel(getattr(core.eager.ops, kernel)))
paddle.CUDAPlace, paddle.to_tensor, paddle.Tensor.copy_ = CUDAPlace, to_tensor, copy_
paddle.is_compiled_with_cuda = lambda: True
paddle.device.set_device = lambda place: setattr(state, "place", place)
paddle.framework._current_expected_place_ = lambda: state.place
_build = {**_availability._build(), "cuda_version": "13.0", "nccl_version": "2.30"}
_availability._build = lambda: _build
