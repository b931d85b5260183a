"""torch.Tensor as an anycomm array."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from anycomm.plugin import Buffer, Device
from anycomm_nccl.arrays import CudaArrays, Relaxed

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
_FLOAT8 = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
DTYPES = {name: getattr(torch, name) for name in ("bool", *_INTEGERS, *_FLOATS, *_FLOAT8)}
_KNOWN = frozenset(DTYPES.values())
_REAL = frozenset(dtype for dtype in _KNOWN if not dtype.is_complex)

# torch has no arithmetic on these. Sums and products wrap to the same bits in the signed type.
SIGNED = {"uint16": "int16", "uint32": "int32", "uint64": "int64"}
_KERNELS = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}

_increment_version = torch._C._increment_version
# A wrapper's own `data_ptr` may give the address of the tensor that it wraps.
_data_ptr, _is_neg = torch.Tensor.data_ptr, torch.Tensor.is_neg

# A tensor with no memory gives its offset as its address. No offset is this large.
_BEYOND_OFFSETS = 1 << 36


def is_in_memory(tensor: Any, address: int) -> bool:
    return bool(address > _BEYOND_OFFSETS or address > 8 * tensor.storage_offset())


def tensor_of(buffer: Buffer, dtype: str = "uint8") -> Any:
    """A 1-d tensor on the memory of a buffer that is not empty."""
    if buffer.device == "cpu":
        return torch.frombuffer(buffer, dtype=DTYPES[dtype])
    # Given the capsule and not the buffer, torch adds no stream ordering.
    return torch.from_dlpack(buffer.view(dtype).__dlpack__())


def _why_unsupported(tensor: Any) -> str | None:
    """Why this tensor is not an array in memory, with the fix."""
    if tensor.is_nested:
        return "a nested tensor; pass the parts from unbind()"
    if tensor.layout is not torch.strided:
        return f"a tensor of layout {tensor.layout}; pass to_dense(), or use an object call"
    if tensor.is_quantized:
        return "a quantised tensor; pass dequantize() or int_repr(), or use an object call"
    if tensor.dtype not in _KNOWN:
        return f"dtype {tensor.dtype}; convert it, or pass view(torch.uint8) to move its bytes"
    if tensor.is_meta:
        return "a meta tensor, which has no data; give it a real device first"
    try:
        if _data_ptr(tensor) > tensor.storage_offset() * tensor.itemsize or not tensor.numel():
            return None
    except (RuntimeError, ValueError):
        pass
    return (
        f"this {type(tensor).__name__}, which has no memory of its own; "
        "pass the plain tensor under it, such as a DTensor's to_local(), "
        "and make the call outside vmap and the other transforms"
    )


def stream_of(device: Device, handle: int) -> Any:
    if handle == 0:
        return torch.cuda.default_stream(device.index)
    return torch.cuda.ExternalStream(handle, device.index)


@contextmanager
def _switched(device: Device, stream: int, mode: AbstractContextManager[None]) -> Iterator[None]:
    # The device first, or leaving the stream makes a context on this thread's former GPU.
    with torch.cuda.device(device.index), torch.cuda.stream(stream_of(device, stream)), mode:
        yield


class TorchArrays(CudaArrays):
    _relaxed: Callable[[], AbstractContextManager[None]] = Relaxed

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        if dtype not in DTYPES:
            raise TypeError(f"torch has no dtype {dtype}")
        return torch.empty(shape, dtype=DTYPES[dtype], device=str(device))

    def export(self, array: Any) -> Any:
        try:  # fast path: the fewest calls that show that the tensor is ordinary
            if (
                array.dtype in _REAL
                and is_in_memory(array, _data_ptr(array))
                and not (array.is_nested or _is_neg(array))
            ):
                return array.detach() if array.requires_grad else array
        except (RuntimeError, ValueError):
            pass
        if reason := _why_unsupported(array):
            raise TypeError(f"anycomm can't take {reason}")
        return None if array.is_conj() or array.is_neg() else array.detach()

    # Shortcuts for the leaves of a container, which cost less than `export` and `written` do.
    _ordinary_types = (torch.Tensor, torch.nn.Parameter)
    _is_lazy = staticmethod(_is_neg)  # of a real tensor: its memory doesn't hold its values
    _all_written = staticmethod(_increment_version)

    def assign(self, dst: Any, src: Any) -> None:
        with torch.inference_mode():  # unlike no_grad, this lets an inference tensor be written
            dst.copy_(src)

    def written(self, array: Any) -> None:
        _increment_version((array,))

    def requires_grad(self, array: Any) -> bool:
        return bool(array.requires_grad)

    def require_grad(self, array: Any) -> None:
        array.requires_grad_()

    def is_plain(self, array: Any) -> bool:
        return (
            type(array) is torch.Tensor
            and (array.is_cpu or array.is_cuda)
            and not array.__dict__
            and _why_unsupported(array) is None
        )

    def as_strided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return array.detach().as_strided(shape, strides).detach()  # to autograd, not a view

    def device_count(self, kind: str) -> int:
        return int(torch.cuda.device_count()) if kind == "cuda" else 0

    def bind(self, device: Device) -> None:
        torch.cuda.set_device(device.index)

    def current_stream(self, device: Device) -> int:
        stream: int = torch._C._cuda_getCurrentRawStream(device.index)
        return stream

    def using(self, device: Device, stream: int) -> AbstractContextManager[object]:
        if torch.cuda.current_device() == device.index and self.current_stream(device) == stream:
            return self._relaxed()
        return _switched(device, stream, self._relaxed())

    def copy(self, dst: Buffer, src: Buffer) -> None:
        if src.nbytes:
            tensor_of(dst).copy_(tensor_of(src))

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> bool:
        dtype = dst.dtype
        if reduction in ("sum", "prod"):
            dtype = SIGNED.get(dtype, dtype)
        if dtype in SIGNED or reduction not in _KERNELS:
            return False
        if dst.nbytes:
            result = tensor_of(dst, dtype)
            _KERNELS[reduction](result, tensor_of(src, dtype), out=result)
        return True
