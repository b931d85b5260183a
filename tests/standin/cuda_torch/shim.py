"""Stream-ordered imitations of the few kernels that the adapter and the conformance suite need."""

import ctypes
import os
import warnings
from ctypes import c_int, c_size_t

import numpy as np
import torch

import standin

_SUM, _PROD, _MAX, _MIN = range(4)
_TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 int16 uint16"
_ATEN = torch.library.Library("aten", "IMPL")
_real_copy = torch.library.get_kernel("aten::copy_", "CUDA")


def _launch(name, types, tensor, *arguments):
    kernel = ctypes.CFUNCTYPE(c_int, *types, c_size_t)((name, standin.library()))
    with torch.cuda.device(tensor.device):
        torch.cuda.check_error(kernel(*arguments, torch.cuda.current_stream().cuda_stream))


def _need(condition, what):
    if not condition:
        raise RuntimeError(f"{what} {standin.NO_KERNEL}")


def _offsets(tensor):
    axes = np.indices(tensor.shape, np.int64, sparse=True)
    total = sum(axis * stride for axis, stride in zip(axes, tensor.stride(), strict=True))
    return np.ascontiguousarray(total * tensor.itemsize, np.int64)


def _move(dst, src):
    to, of = _offsets(dst), _offsets(src.expand_as(dst))
    pointers = dst.data_ptr(), to.ctypes.data, src.data_ptr(), of.ctypes.data
    _launch("standin_copy_kernel", [c_size_t] * 6, dst, *pointers, dst.numel(), dst.itemsize)


def _combine(total, x, reduction):
    dtype = torch.uint8 if total.dtype == torch.bool else total.dtype.to_real()
    code = _TYPES.split().index(str(dtype).removeprefix("torch."))
    arguments = total.data_ptr(), x.data_ptr(), x.nbytes, code, reduction
    _launch("standin_reduce_kernel", [c_size_t] * 3 + [c_int] * 2, total, *arguments)


def _fill(tensor, value):
    """Made of memsets, since a copy from the host can't be captured."""
    if tensor.numel():
        element = torch.empty((), dtype=tensor.dtype, device=tensor.device)
        pattern = torch.tensor([value], dtype=tensor.dtype, device="cpu").view(torch.uint8)
        for address, byte in enumerate(pattern.tolist(), element.data_ptr()):
            _launch("standin_memset", [c_size_t, c_int, c_size_t], tensor, address, byte, 1)
        _move(tensor, element)
    return tensor


def _copy(keys, dst, src, non_blocking=False):
    if dst.is_cuda != src.is_cuda and not non_blocking:
        # The real copy would wait for this with the GIL, which it has only when called from here.
        torch.cuda.current_stream((dst if dst.is_cuda else src).device).synchronize()
    conj, neg = dst.is_conj() != src.is_conj(), dst.is_neg() != src.is_neg()
    dense = dst.is_contiguous() and src.is_contiguous() and dst.shape == src.shape
    if not (dst.is_cuda and src.is_cuda and dst.numel()) or (dense and not (conj or neg)):
        return _real_copy.call_boxed(keys, dst, src, non_blocking)
    _need(dst.dtype == src.dtype, "a conversion")
    if conj or neg:
        plain, signs = (torch.empty(dst.shape, dtype=dst.dtype, device=dst.device) for _ in "12")
        real, imaginary = (-1) ** neg, (-1) ** (neg + conj)
        _move(plain, src)
        _fill(signs, complex(real, imaginary) if dst.is_complex() else real)
        _combine(plain, signs, _PROD)
        src = plain
    _move(dst, src)
    return dst


def _reduction(usual, for_bool):
    def apply(total, x, *, out, alpha=1):
        alike = torch.is_tensor(x) and (x.shape, x.dtype) == (total.shape, total.dtype)
        _need(alike and alpha == 1 and out.data_ptr() == total.data_ptr(), "this arithmetic")
        _need(total.is_contiguous() and x.is_contiguous(), "arithmetic on a view")
        _need(usual == _SUM or not x.is_complex(), "a complex product")
        _combine(total, x, for_bool if x.dtype == torch.bool else usual)
        return out

    return apply


def _on_host(function):
    """For the sizes in torch's object calls, which read the answer at once."""

    def apply(*arguments, **options):
        _need(arguments[0].numel() == 1, "this arithmetic")
        on_host = (each.cpu() if torch.is_tensor(each) else each for each in arguments)
        return function(*on_host, **options).to(arguments[0].device)

    return apply


def install():
    if os.environ.get("STANDIN_KERNELS") != "1":
        return
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        _ATEN.impl("copy_", _copy, "CUDA", with_keyset=True)
        _ATEN.impl("fill_.Scalar", _fill, "CUDA")
        _ATEN.impl("add.out", _reduction(_SUM, _MAX), "CUDA")
        _ATEN.impl("mul.out", _reduction(_PROD, _MIN), "CUDA")
        _ATEN.impl("maximum.out", _reduction(_MAX, _MAX), "CUDA")
        _ATEN.impl("minimum.out", _reduction(_MIN, _MIN), "CUDA")
        _ATEN.impl("gt.Tensor", _on_host(torch.gt), "CUDA")
        _ATEN.impl("add.Tensor", _on_host(torch.add), "CUDA")
        _ATEN.impl("sum", _on_host(torch.sum), "CUDA")
