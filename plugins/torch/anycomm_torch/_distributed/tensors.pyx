"""Gives tensors to the communicator as flat NumPy arrays.

Gloo matches tensors by their number of elements, and working programs rely on it, such as by
reducing a 0-d loss with `zeros(1)`. Nor does it tell autograd that it has written to one.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF
from dlpack cimport DL_COMPLEX, DL_CPU, DLExchange, DLTensor
from libc.stdint cimport uintptr_t

import numpy as np
import torch
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

from anycomm_torch._arrays import DTYPES, TorchArrays, is_in_memory

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(void *, void *, int, cnp.npy_intp *, void *, void *, int, void *)
    void *ndarray_type "((void *)&PyArray_Type)"

cdef extern from "tiled_copy.h":
    bint tiled_copy(const DLTensor *, const DLTensor *) nogil

cdef extern from "Python.h":
    void *PyEval_GetGlobals()

cdef object ARRAYS = TorchArrays(), BYTE = np.dtype("uint8")
cdef object TENSOR = torch.Tensor, PARAMETER = torch.nn.Parameter
cdef dict NAMES = {dtype: name for name, dtype in DTYPES.items()}
cdef dict numpy_dtypes = {}  # a cache, by DLPack's code and bits
# From this size NumPy asks for huge pages. torch doesn't, and its page faults outlast a reduction.
cdef Py_ssize_t HUGE_PAGES_FROM = 4 << 20
cdef object is_neg = TENSOR.is_neg
cdef DLExchange *exchange = <DLExchange *>PyCapsule_GetPointer(
    TENSOR.__dlpack_c_exchange_api__, "dlpack_exchange_api"
)
# Each gives true while something wants to see calls on their way through torch's dispatcher.
cdef tuple observers = (
    torch._C._len_torch_dispatch_stack,
    torch._C._autograd._profiler_enabled,
    torch._C._are_functorch_transforms_active,
    _allow_inflight_collective_as_graph_input,
)


cdef class Plan:
    """One call: the communicator's collective `name`, then `steps`, and then `copies`.

    Each of `steps` is a generator that yields what it waits for, and may return an error.
    """

    cdef public object name, x, out, root, reduction, label
    cdef public list steps, copies

    def __init__(self, name, x, out, list copies, root=None):
        self.name, self.x, self.out, self.copies, self.root = name, x, out, copies, root
        self.steps = []


def numpy_dtype(name):
    if not hasattr(np, name):
        import ml_dtypes  # it gives NumPy the other names, and is slow to import
    return np.dtype(name)


cdef object array_at(uintptr_t address, cnp.npy_intp count, dtype, owner):
    Py_INCREF(dtype)  # which NumPy steals
    array = PyArray_NewFromDescr(
        ndarray_type, <void *>dtype, 1, &count, NULL, <void *>address, cnp.NPY_ARRAY_WRITEABLE, NULL
    )
    cnp.set_array_base(<cnp.ndarray>array, owner)
    return array


cdef bint describe(tensor, DLTensor *found) except -1:
    """Whether the tensor's values are in host memory of its own, in any order."""
    try:
        exchange.describe(<void *>tensor, found)
    except (BufferError, RuntimeError, ValueError):
        return False
    if found.device_type != DL_CPU or is_neg(tensor):
        return False
    if found.code == DL_COMPLEX and tensor.is_conj():
        return False
    return is_in_memory(tensor, <uintptr_t>found.data + found.byte_offset)


cdef object if_empty(tensor):
    name = NAMES.get(tensor.dtype)
    return None if name is None or tensor.numel() else np.empty(0, numpy_dtype(name))


cdef object flat(tensor):
    """An array on the tensor's own memory, if that is the host's and holds its values in order."""
    cdef DLTensor found
    if not describe(tensor, &found):
        return if_empty(tensor)
    cdef cnp.dtype dtype = numpy_dtypes.get(key := found.code << 8 | found.bits)
    if dtype is None:
        if tensor.dtype not in NAMES:
            return None
        dtype = numpy_dtypes[key] = numpy_dtype(NAMES[tensor.dtype])
    cdef cnp.npy_intp count = 1
    cdef int axis
    for axis in reversed(range(found.ndim)):
        if found.shape[axis] != 1 and found.strides[axis] != count:
            return if_empty(tensor)
        count *= found.shape[axis]
    cdef uintptr_t address = <uintptr_t>found.data + found.byte_offset
    return None if address % dtype.alignment else array_at(address, count, dtype, tensor)


cdef int assign(tensor, values) except -1:
    cdef DLTensor to, origin
    cdef bint copied = describe(tensor, &to) and describe(values, &origin)
    if copied:
        with nogil:
            copied = tiled_copy(&to, &origin)
    if not copied:
        ARRAYS.assign(tensor, values)
    return 0


cdef object as_bytes(tensor):
    """A tensor on the same memory, for a dtype that anycomm lacks."""
    if tensor.is_quantized:
        raise TypeError("a quantised tensor can't be sent; send its int_repr()")
    return tensor.detach().unsqueeze(-1).view(torch.uint8)


cdef object host_copy(tensor, bint filled):
    ARRAYS.export(tensor)  # which says why, if it is no array in memory
    if tensor.nbytes < HUGE_PAGES_FROM:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    else:
        copy = torch.from_numpy(np.empty(tensor.nbytes, BYTE)).view(tensor.dtype).view(tensor.shape)
    if filled:
        assign(copy, tensor)
    return copy


def source(tensor):
    """The array of a tensor that the call only reads."""
    array = flat(tensor)
    if array is not None:
        return array
    if tensor.dtype not in NAMES:
        return source(as_bytes(tensor))
    return flat(host_copy(tensor, True))


def target(tensor, list copies, bint is_read=False):
    """The array for a tensor's result. If it is a copy, that is noted for `copy_back`."""
    array = flat(tensor)
    if array is not None:
        return array
    if tensor.dtype not in NAMES:
        return target(as_bytes(tensor), copies, is_read)
    copy = host_copy(tensor, is_read)
    copies.append((tensor.data, copy))
    return flat(copy)


def copy_back(list copies):
    for tensor, result in copies:
        assign(tensor, result)


def apart(cnp.ndarray x, cnp.ndarray out, Py_ssize_t rank=-1):
    """`x`, or a copy if it overlaps `out`, other than by one being this rank's row of the other."""
    cdef char *a = <char *>cnp.PyArray_DATA(x)
    cdef char *b = <char *>cnp.PyArray_DATA(out)
    cdef Py_ssize_t a_bytes = cnp.PyArray_NBYTES(x), b_bytes = cnp.PyArray_NBYTES(out)
    if a + a_bytes <= b or b + b_bytes <= a:
        return x
    if rank >= 0 and (a == b + rank * a_bytes if a_bytes < b_bytes else b == a + rank * b_bytes):
        return x
    return x.copy()


cdef bint are_plain(values) except -1:
    for value in values:
        if type(value) is list:
            if not are_plain(<list>value):
                return False
        elif type(value) is TENSOR or type(value) is PARAMETER:
            if not (value.is_cpu or value.is_cuda):
                return False
        elif type(value) is not int:
            return False
    return True


cdef bint is_observed() except -1:
    for observes in observers:
        if observes():
            return True
    return False


def may_skip_dispatcher(arguments):
    """Whether torch's dispatcher would only pass these tensors on, and nothing would see it."""
    return not is_observed() and are_plain(arguments)


def lone_array(tensor):
    """The array on a real tensor's own memory, if it has one and may skip the dispatcher."""
    if (type(tensor) is not TENSOR and type(tensor) is not PARAMETER) or is_observed():
        return None
    array = None if tensor.is_sparse else flat(tensor)  # which torch takes a millisecond to refuse
    return None if array is None or cnp.PyArray_ISCOMPLEX(<cnp.ndarray>array) else array


def always_dispatch():
    global observers
    observers += (lambda: True,)


def is_called_from(module):
    """Whether the innermost Python frame is this module's. Compiled code has no frames."""
    namespace = module.__dict__
    return PyEval_GetGlobals() == <void *>namespace
