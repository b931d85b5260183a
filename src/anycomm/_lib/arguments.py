"""Checks a call's arguments, before anything is sent."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from anycomm._arrays import raw, view_of
from anycomm._device import CPU, Device
from anycomm._dtypes import ITEMSIZE, REDUCTIONS, reductions_of
from anycomm._native.buffer import View

Shape = tuple[int, ...]


class Operand:
    """An array argument. `view` is of a copy, if the array's adapter won't export it."""

    __slots__ = ("array", "name", "view")

    def __init__(self, array: Any, name: str, device: Device) -> None:
        try:
            view = view_of(array)
        except (TypeError, BufferError, RuntimeError) as error:
            raise TypeError(f"{name}: {error}") from None
        if device != CPU and view.device != CPU and view.device != device:
            raise ValueError(
                f"{name} is on {view.device}, but this communicator is on {device}; move it there"
            )
        self.array, self.name, self.view = array, name, view


def destination(array: Any, name: str, device: Device) -> Operand:
    operand = Operand(array, name, device)
    view = operand.view
    if view.readonly:
        raise ValueError(f"{name} is read-only, but the result goes there; pass a writable array")
    if view.strides and view.buffer.nbytes and _overlaps_itself(view):
        raise ValueError(f"{name} has elements that share memory, as a broadcast array has")
    return operand


def _overlaps_itself(view: View) -> bool:
    assert view.strides
    steps = sorted((abs(s), n) for s, n in zip(view.strides, view.shape, strict=True) if n > 1)
    extent = ITEMSIZE[view.dtype]
    for stride, length in steps:
        if stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def check_timeout(timeout: object) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is a number of seconds, or None; got {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, or math.inf for none; got {timeout!r}")


def check_rank(rank: Any, name: str, size: int) -> int:
    if type(rank) is not int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} is a rank, an integer from 0 to {size - 1}; got {rank!r}")
        rank = operator.index(rank)
    if not 0 <= rank < size:
        raise ValueError(f"{name}={rank} is not a rank of this communicator: use 0 to {size - 1}")
    return int(rank)


def check_reduction(op: object, dtype: str) -> None:
    if not isinstance(op, str) or op not in REDUCTIONS:
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f"op is one of {', '.join(map(repr, REDUCTIONS))}; got {op!r}")
    if op not in reductions_of(dtype):
        raise ValueError(f"{dtype} has no {op!r}; it takes {', '.join(reductions_of(dtype))}")


def check_rows(x: Operand, size: int) -> Shape:
    """The shape of one row."""
    shape = x.view.shape
    if shape[:1] != (size,):
        raise ValueError(f"{x.name} needs a row for each rank, shape ({size}, ...); got {shape}")
    return shape[1:]


def check_items(items: object, name: str, size: int) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise TypeError(f"{name} is a list with an item for each rank; got {type(items).__name__}")
    if len(items) != size:
        raise ValueError(f"{name} needs {size} items, one for each rank; got {len(items)}")
    return items


def check_result(out: Operand, dtype: str, shape: Shape, stacked: bool) -> None:
    view = out.view
    if view.dtype != dtype:
        raise TypeError(f"{out.name} has dtype {view.dtype}, but the result is {dtype}")
    if view.shape == shape:
        return
    joined = (math.prod(shape[:2]), *shape[2:]) if stacked and len(shape) > 1 else None
    if view.shape != joined:
        either = f" (or {joined}, concatenated)" if joined else ""
        raise ValueError(f"{out.name} has shape {view.shape}, but the result's is {shape}{either}")


def _bounds(view: View) -> tuple[int, int]:
    if view.strides is None:
        return view.buffer.address, view.buffer.address + view.buffer.nbytes
    low, high = np.lib.array_utils.byte_bounds(raw(view))
    return low, high


def overlap(a: View, b: View) -> bool:
    if a.device != b.device or not a.buffer.nbytes or not b.buffer.nbytes:
        return False
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a_high <= b_low or b_high <= a_low:
        return False
    return (a.contiguous and b.contiguous) or bool(np.shares_memory(raw(a), raw(b)))


def _steps(array: np.ndarray[Any, Any]) -> tuple[object, ...]:
    steps = [pair for pair in zip(array.shape, array.strides, strict=True) if pair[0] > 1]
    return array.__array_interface__["data"][0], steps


def is_row(part: View, whole: View, index: int, count: int) -> bool:
    """Whether `part` is exactly the index-th of `count` equal parts of `whole`."""
    if part.contiguous and whole.contiguous:
        return part.buffer.address == whole.buffer.address + index * part.buffer.nbytes
    row = np.split(raw(whole), count)[index] if count > 1 else raw(whole)
    return _steps(row) == _steps(raw(part))


def check_apart(writes: Sequence[Operand], reads: Sequence[Operand]) -> None:
    """No destination overlaps another array of the call."""
    operands = [(True, operand) for operand in writes] + [(False, operand) for operand in reads]
    spans = [(*_bounds(o.view), written, o) for written, o in operands if o.view.buffer.nbytes]
    spans.sort(key=lambda span: span[0])
    for at, (_, high, written, operand) in enumerate(spans):
        for index in range(at + 1, len(spans)):
            low, _, other_written, other = spans[index]
            if low >= high:
                break
            if (written or other_written) and overlap(operand.view, other.view):
                raise overlap_error(operand, other)


def overlap_error(a: Operand, b: Operand) -> ValueError:
    return ValueError(
        f"{a.name} and {b.name} overlap in memory; copy one of them. The in-place forms are "
        "out=x in a reduction, x=out[rank] in all_gather and out=x[rank] in reduce_scatter"
    )
