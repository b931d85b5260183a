"""Brings torch's arguments to the flat form in which the ranks compare them.

Gloo matches tensors by their number of elements, and working programs rely on it, such as by
reducing a 0-d loss with `zeros(1)`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from anycomm_torch._arrays import TorchArrays

_ARRAYS = TorchArrays()

Copies = list[tuple[Any, Any]]
"""The caller's tensors, each with the flat one that will hold its result."""


class InvalidArgument(Exception):
    """A bad argument, found before the communicator has seen the call.

    The collective must still count on this rank, or the other ranks would pair their call with this
    rank's next one. So this object is passed to the communicator in place of an array, and raises
    the error when the communicator reads it.
    """

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        self.error = kind(message)

    def __dlpack_device__(self) -> NoReturn:
        raise self.error from None

    __dlpack__ = __dlpack_device__


def only(tensors: Any) -> Any:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidArgument(f"the anycomm backend takes one tensor a rank; got {len(tensors)}")
    return tensors[0]


def flat(tensor: Any) -> Any:
    try:
        _ARRAYS.export(tensor)
    except TypeError as error:
        raise InvalidArgument(str(error), TypeError) from None
    return tensor if tensor.dim() == 1 else tensor.detach().reshape(-1)


def flat_output(tensor: Any, copies: Copies) -> Any:
    result = flat(tensor)
    if result is not tensor and result.data_ptr() != tensor.data_ptr():
        copies.append((tensor, result))
    return result


def rows(tensor: Any, size: int) -> Any:
    if tensor.numel() % size:
        raise InvalidArgument(f"{tensor.numel()} elements don't divide among {size} ranks")
    return tensor.unflatten(0, (size, tensor.numel() // size))


def check_list(tensors: Sequence[Any], size: int, like: Any, rank: int | None = None) -> bool:
    """Check that there is a tensor for each rank. Returns whether all are as long as `like`.

    A tensor of another length is an error; if `rank` is given, only that rank's tensor is.
    """
    if len(tensors) != size:
        raise InvalidArgument(
            f"the list needs a tensor for each of {size} ranks; got {len(tensors)}"
        )
    for index, tensor in enumerate(tensors):
        if rank in (None, index) and tensor.numel() != like.numel():
            raise InvalidArgument(
                f"tensor {index} of the list needs {like.numel()} elements; it has {tensor.numel()}"
            )
    return all(tensor.numel() == like.numel() for tensor in tensors)


def stacked(tensors: Sequence[Any]) -> Any:
    return torch.stack([flat(tensor).detach() for tensor in tensors])


def split(tensor: Any, sizes: Sequence[int], size: int) -> list[Any]:
    """The parts of `all_to_all_single`'s tensor, along its first dimension."""
    length = tensor.shape[0] if tensor.dim() else 0
    sizes = list(sizes) or [length // size] * size
    if not tensor.dim() or len(sizes) != size or sum(sizes) != length or min(sizes) < 0:
        raise InvalidArgument(
            f"split sizes {sizes} don't cut a tensor of shape {tuple(tensor.shape)} in {size}"
        )
    return list(tensor.detach().split(sizes))


def copy_back(copies: Copies) -> None:
    for index, (tensor, result) in enumerate(copies):
        if result.numel() != tensor.numel() or result.dtype != tensor.dtype:
            raise ValueError(
                f"rank {index} sent {result.numel()} elements of {result.dtype}, "
                f"and its place in the output has {tensor.numel()} of {tensor.dtype}"
            )
        _ARRAYS.assign(tensor, result.view(tensor.shape))
