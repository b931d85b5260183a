"""Paddle's tensors, for the core."""

from contextlib import AbstractContextManager
from typing import Any

from anycomm.plugin import Buffer, Device
from anycomm_nccl.arrays import CudaArrays
from anycomm_paddle import _cuda
from anycomm_paddle._library import core, paddle
from anycomm_paddle._tensors import place_of, tensor_of

_HOST = paddle.CPUPlace()
_KERNELS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
_STORAGE_ONLY = ("uint16", "uint32", "uint64")  # Paddle has these dtypes, and no kernel for them


class PaddleArrays(CudaArrays):
    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        # By the enum, since the name "uint16" means bfloat16 to Paddle.
        kind = core.DataType.__members__.get(dtype.upper())
        if kind is None:
            raise TypeError(f"Paddle has no dtype {dtype}")
        if dtype in _STORAGE_ONLY:
            return core.eager.ops.view_dtype(self.empty(shape, dtype[1:], device), kind)
        if device == "cpu":
            return core.eager.ops.empty(list(shape), kind, _HOST)
        with _cuda.enqueuing(device):
            return core.eager.ops.empty(list(shape), kind, place_of(device))

    def export(self, array: Any) -> Any:
        if array.is_dense() and array._is_dense_tensor_hold_allocation():
            return array if array.stop_gradient else array.detach()
        if array.is_dense() and 0 in array.shape:  # with no memory, it has no place either
            return core.eager.ops.empty(array.shape, array.dtype, _HOST)
        if array.is_sparse() or array.is_selected_rows():
            raise TypeError("a sparse Paddle tensor can't be sent as an array; call to_dense()")
        if array.is_dist():
            raise TypeError("a distributed Paddle tensor can't be sent; pass its local shard")
        raise ValueError("this Paddle tensor has no memory: it was released, or never initialised")

    def assign(self, dst: Any, src: Any) -> None:
        device = f"cuda:{dst.place.gpu_device_id()}" if dst.place.is_gpu_place() else "cpu"
        with _cuda.enqueuing(Device(device)):
            # A blocking copy would run on the legacy stream, unordered with the current one.
            dst.detach().copy_(src.detach(), False)

    def written(self, array: Any) -> None:
        array._bump_inplace_version()

    def requires_grad(self, array: Any) -> bool:
        return not array.stop_gradient

    def require_grad(self, array: Any) -> None:
        array.stop_gradient = False

    def is_plain(self, array: Any) -> bool:
        # Paddle's own pickling keeps no more than this of a Parameter either.
        return bool(array.is_dense()) and type(array).__reduce_ex__ is paddle.Tensor.__reduce_ex__

    def device_count(self, kind: str) -> int:
        cuda = kind == "cuda" and paddle.is_compiled_with_cuda()
        return int(core.get_cuda_device_count()) if cuda else 0

    def bind(self, device: Device) -> None:
        _cuda.bind(device)

    def current_stream(self, device: Device) -> int:
        return _cuda.current_stream(device)

    def using(self, device: Device, stream: int) -> AbstractContextManager[object]:
        return _cuda.using(device, stream)

    def copy(self, dst: Buffer, src: Buffer) -> None:
        _cuda.copy(dst, src)

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> bool:
        if reduction not in _KERNELS or dst.dtype in _STORAGE_ONLY or not dst.nbytes:
            return False
        with _cuda.enqueuing(dst.device):
            return _reduce(tensor_of(dst), tensor_of(src), reduction)


def _reduce(target: Any, x: Any, reduction: str) -> bool:
    try:
        result = getattr(core.eager.ops, _KERNELS[reduction])(target, x)
    except RuntimeError:  # which dtypes have a kernel varies with the build
        return False
    if result.dtype != target.dtype:  # narrowed by the caller's auto_cast
        return False
    target.copy_(result, False)
    return True
