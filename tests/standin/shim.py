"""Points CuPy's calls into CUDA at the simulated device. This relies on CuPy 14.2's internals."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_void_p, py_object

import numpy as np
from cuda import pathfinder

import standin

_C_TYPES = {
    "int": c_int,
    "unsigned int": c_uint,
    "intptr_t": c_ssize_t,
    "size_t": c_size_t,
    "float": ctypes.c_float,
}
_RELAXED = 2
_TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 int16 uint16"


def _function(library, name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))


_name_of = _function(ctypes.pythonapi, "PyCapsule_GetName", c_char_p, py_object)
_pointer_of = _function(ctypes.pythonapi, "PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_repoint = _function(ctypes.pythonapi, "PyCapsule_SetPointer", c_int, py_object, c_void_p)


def _callable(name, signature):
    """The replacement as Python code calls it, typed from the signature that Cython exports."""
    result, _, arguments = signature.partition("(")
    arguments = arguments.partition("int __pyx_skip_dispatch")[0].split(", ")[:-1]
    types = [_C_TYPES[argument] for argument in arguments]
    result = _C_TYPES.get(result.strip(), py_object)
    return _function(standin.library("bindings.so"), name, result, *types)


def before_import():
    """Cython modules copy these pointers when they load, so this must come first."""
    from cupy_backends.cuda.api import driver, runtime

    standin.library("libnccl.so.2")  # loaded first, it wins over an installed NCCL
    bindings = standin.library("bindings.so")
    check = runtime.__pyx_capi__["check_status"]
    bindings.standin_bind(c_void_p(_pointer_of(check, _name_of(check))))
    for module in (runtime, driver):
        for name, capsule in module.__pyx_capi__.items():
            if replacement := getattr(bindings, f"cupy_{name}", None):
                _repoint(capsule, ctypes.cast(replacement, c_void_p))
                setattr(module, name, _callable(f"cupy_{name}", _name_of(capsule).decode()))
    begin = _function(bindings, "cupy_streamBeginCapture", py_object, c_ssize_t, c_int, c_void_p)
    runtime.streamBeginCapture = lambda stream, mode=_RELAXED: begin(
        stream, 0, (c_int * 2)(1, mode)
    )


def after_import(cupy):
    device = standin.library()
    take = _function(device, "standin_pool_malloc", c_size_t, c_size_t, c_size_t)
    give = _function(device, "standin_pool_free", None, c_size_t)

    def malloc(size, index):
        address = take(size, cupy.cuda.get_current_stream().ptr)
        if not address:
            raise MemoryError(size)
        return address

    def refuse(*args, **options):
        raise RuntimeError(f"this {standin.NO_KERNEL}")

    # In place of CuPy's pool, which would hide a stale pointer by reusing its block.
    class Block(int):
        def __del__(self):
            give(self)

    def allocate(size):
        index = cupy.cuda.runtime.getDevice()
        address = malloc(size, index) if size else 0
        memory = cupy.cuda.UnownedMemory(address, size, Block(address) if size else None, index)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)
    pathfinder.find_nvidia_header_directory = lambda name: ""  # its absence would be raised first
    cupy.cuda.compiler._compile_module_with_cache = refuse
    if os.environ.get("STANDIN_KERNELS") == "1":
        _imitate_kernels(cupy)


def _imitate_kernels(cupy):
    """Stream-ordered imitations of the CuPy functions with a kernel that the adapter calls."""
    device, size = standin.library(), c_size_t
    copy, reduce = device.standin_copy_kernel, device.standin_reduce_kernel  # these free the GIL
    copy.argtypes, reduce.argtypes = [size] * 7, [size, size, size, c_int, c_int, size]

    def launch(kernel, *arguments):
        cupy.cuda.runtime.check_status(kernel(*arguments, cupy.cuda.get_current_stream().ptr))

    def offsets(array):
        axes = np.indices(array.shape, np.int64, sparse=True)
        total = sum(axis * stride for axis, stride in zip(axes, array.strides, strict=True))
        return np.ascontiguousarray(total, np.int64)

    def copyto(dst, src):
        assert (dst.shape, dst.dtype) == (src.shape, src.dtype)
        if dst.size:
            to, of = offsets(dst), offsets(src)
            pointers = dst.data.ptr, to.ctypes.data, src.data.ptr, of.ctypes.data
            launch(copy, *pointers, dst.size, dst.itemsize)

    def ufunc(reduction, for_bool):
        def apply(total, x, out):
            assert out is total and (total.shape, total.dtype) == (x.shape, x.dtype)
            assert total.dtype.kind != "c" or reduction == 0
            parts = {"bool": "uint8", "complex64": "float32", "complex128": "float64"}
            code = _TYPES.split().index(parts.get(x.dtype.name, x.dtype.name))
            how = for_bool if x.dtype == bool else reduction
            launch(reduce, total.data.ptr, x.data.ptr, x.nbytes, code, how)

        return apply

    cupy.copyto = copyto
    cupy.ndarray.conj = lambda array: cupy.asarray(array.get().conj())  # for the conformance suite
    cupy.add, cupy.multiply = ufunc(0, 2), ufunc(1, 3)
    cupy.maximum, cupy.minimum = ufunc(2, 2), ufunc(3, 3)
