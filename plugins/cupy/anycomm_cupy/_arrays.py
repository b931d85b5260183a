"""CuPy's arrays, streams and copies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cupy.cuda import compiler, runtime

from anycomm.plugin import Buffer, Device
from anycomm_cupy._cuda import on_device
from anycomm_nccl.arrays import CudaArrays, Relaxed

_get_current_stream = cupy.cuda.get_current_stream
_UFUNCS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


class _Stream(int):
    """A stream handle that keeps its Stream object, and so the stream, alive during a call."""

    owner: object = None


class CupyArrays(CudaArrays):
    def __init__(self) -> None:
        self._no_kernel: set[tuple[str, str]] = set()
        self._latest = _Stream()

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        if device.kind != "cuda":
            raise TypeError(f"CuPy's arrays live on a GPU, not on {device!r}; use NumPy there")
        with on_device(device.index):
            return cupy.ndarray(shape, _dtype(dtype))

    def export(self, array: Any) -> Any:
        # CuPy's DLPack divides strides as unsigned numbers, which garbles the negative ones.
        return array if array._c_contiguous or min(array.strides) >= 0 else None

    def assign(self, dst: Any, src: Any) -> None:
        with on_device(dst.data.device_id):
            if dst.flags.c_contiguous and src.flags.c_contiguous:
                dst.data.copy_from_device_async(src.data, dst.nbytes)
            else:
                cupy.copyto(dst, src)

    def is_plain(self, array: Any) -> bool:
        return type(array) is cupy.ndarray

    def device_count(self, kind: str) -> int:
        try:
            return int(runtime.getDeviceCount()) if kind == "cuda" else 0
        except runtime.CUDARuntimeError:  # no driver, or no GPU
            return 0

    def bind(self, device: Device) -> None:
        runtime.setDevice(device.index)

    def current_stream(self, device: Device) -> int:
        stream, handle = _get_current_stream(device.index), self._latest
        if stream is not handle.owner:
            handle = _Stream(stream.ptr)
            handle.owner, self._latest = stream, handle
        return handle

    @contextmanager
    def using(self, device: Device, stream: int) -> Iterator[None]:
        with on_device(device.index), Relaxed():
            previous = cupy.cuda.get_current_stream(device.index)
            if previous.ptr == stream:
                yield
                return
            # Leaving a `with stream` block forgets a stream that the caller chose by use().
            _wrap(stream).use()
            try:
                yield
            finally:
                previous.use()

    def copy(self, dst: Buffer, src: Buffer) -> None:
        if not src.nbytes:
            return
        device = src.device if dst.device == "cpu" else dst.device
        stream = self.current_stream(device)
        with on_device(device.index):
            runtime.memcpyAsync(dst.address, src.address, src.nbytes, runtime.memcpyDefault, stream)
            # The driver has read pageable memory by now, but reads pinned memory in stream order.
            if dst.device == "cpu" or (src.device == "cpu" and _is_pinned(src)):
                runtime.streamSynchronize(stream)

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> bool:
        kernel = (dst.dtype, reduction)
        if reduction not in _UFUNCS or kernel in self._no_kernel:
            return False
        with on_device(dst.device.index):
            try:
                total = _array(dst)
                getattr(cupy, _UFUNCS[reduction])(total, _array(src), out=total)
            except (TypeError, RuntimeError, compiler.CompileException):
                # CuPy compiles kernels on first use, which takes NVRTC and the CUDA headers.
                self._no_kernel.add(kernel)
                return False
        return True


def _dtype(name: str) -> Any:
    if name.startswith("float8"):
        raise TypeError(f"CuPy has no dtype {name}")
    if name != "bfloat16":
        return name
    if (
        int(cupy.__version__.partition(".")[0]) < 14
        or np.lib.NumpyVersion(np.__version__) < "2.1.2"
    ):
        raise TypeError(
            "CuPy has bfloat16 from version 14, with NumPy 2.1.2 or later; upgrade them"
        )
    import ml_dtypes

    return ml_dtypes.bfloat16


def _array(buffer: Buffer) -> Any:
    memory = cupy.cuda.UnownedMemory(buffer.address, buffer.nbytes, buffer, buffer.device.index)
    return cupy.ndarray((buffer.count,), _dtype(buffer.dtype), cupy.cuda.MemoryPointer(memory, 0))


def _is_pinned(buffer: Buffer) -> bool:
    return bool(runtime.pointerGetAttributes(buffer.address).type != runtime.memoryTypeUnregistered)


def _wrap(stream: int) -> Any:
    if stream == 0:
        if os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0") == "0":
            return cupy.cuda.Stream.null
        stream = runtime.streamLegacy  # with that setting, CuPy takes 0 for the thread's stream
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
    return cupy.cuda.ExternalStream(stream)
