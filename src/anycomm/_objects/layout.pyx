"""Keeps the memory order of an array inside an object, as its framework's pickling does.

The array travels with its axes sorted by stride. So one with no gaps is contiguous at both ends,
and is not copied. Strides here count elements.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from anycomm._core.buffer cimport BFLOAT16, FIRST_FLOAT8, ITEMSIZE
from anycomm._core.view cimport View, given_layout, kind_of

import pickle

import numpy as np

from anycomm._arrays.convert import describe, from_numpy, to_numpy

cnp.import_array()

# Older versions of NumPy pickle every order but Fortran's as row-major.
cdef bint NUMPY_KEEPS_ANY_ORDER = not pickle.loads(
    pickle.dumps(np.zeros((2, 2, 2)).transpose(1, 0, 2), 5)
).flags.c_contiguous


cdef tuple strides_on_arrival(View view):
    """None for an array that arrives row-major."""
    if cnp.PyArray_CheckExact(view.given):
        return None if cnp.PyArray_IS_C_CONTIGUOUS(view.given) else ndarray_strides(view)
    if view.kind.as_strided is None:
        return None
    return tensor_strides(given_layout(view) if view.stands_in else view)


cdef tuple ndarray_strides(View view):
    if cnp.PyArray_IS_F_CONTIGUOUS(view.given):
        return packed_strides(view, list(reversed(range(view.ndim))))
    # NumPy has no buffer for the types of ml_dtypes, and pickles them as the older versions do.
    cdef bint has_buffer = view.code != BFLOAT16 and view.code < FIRST_FLOAT8
    if not (NUMPY_KEEPS_ANY_ORDER and has_buffer and is_dense(view)):
        return None
    return packed_strides(view, by_stride(strides_of(view)))


cdef tuple tensor_strides(View view):
    """Its own strides. A view with gaps keeps only their order, and a broadcast one not that."""
    cdef int64_t step = ITEMSIZE[view.code], inner = 0
    cdef bint row_major = True, ascending = True
    cdef int axis
    for axis in range(view.ndim - 1, -1, -1):
        row_major &= view.strides[axis] == step
        step *= max(view.dims[axis], 1)
        if view.dims[axis] > 1 and view.nbytes:
            if view.strides[axis] <= 0:
                return None
            ascending &= view.strides[axis] >= inner
            inner = view.strides[axis]
    if row_major:
        return None
    if is_dense(view):
        return strides_of(view)
    return None if ascending else packed_strides(view, by_stride(strides_of(view)))


cdef bint is_dense(View view) noexcept:
    """Whether the elements fill their memory, forwards, in some order of the axes."""
    cdef int64_t step = ITEMSIZE[view.code]
    cdef int axis
    while step < view.nbytes:
        for axis in range(view.ndim):
            if view.dims[axis] > 1 and view.strides[axis] == step:
                step *= view.dims[axis]
                break
        else:
            return False
    return True


cdef tuple strides_of(View view):
    return tuple([llabs(view.strides[axis]) // ITEMSIZE[view.code] for axis in range(view.ndim)])


cdef list by_stride(tuple strides):
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


cdef tuple packed_strides(View view, list order):
    cdef list strides = [0] * view.ndim
    cdef int64_t step = 1
    cdef int axis
    for axis in reversed(order):
        strides[axis] = step
        step *= view.dims[axis]
    return tuple(strides)


cdef object in_memory_order(View view, tuple strides):
    """An alias of the array, whose row-major order is the memory order of `strides`."""
    cdef list order = by_stride(strides)
    if cnp.PyArray_CheckExact(view.given):
        return view.given.transpose(order)
    cdef tuple own = strides_of(given_layout(view))
    shape = tuple([view.dims[axis] for axis in order])
    return view.kind.as_strided(view.given, shape, tuple([own[axis] for axis in order]))


cdef object restride(object array, tuple shape, tuple strides):
    """Undo `in_memory_order` on the new array that it was received into, of any framework."""
    kind = kind_of(array)
    if kind.as_strided is not None:
        return kind.as_strided(array, shape, strides)
    if not cnp.PyArray_CheckExact(array):
        ordered = restride(to_numpy(array), shape, strides)
        return from_numpy(ordered, kind.name, describe(array).device)
    # In place, so that it still owns its memory. Nothing else has seen this array yet.
    for axis in range(len(shape)):
        cnp.PyArray_DIMS(array)[axis] = shape[axis]
        cnp.PyArray_STRIDES(array)[axis] = strides[axis] * cnp.PyArray_ITEMSIZE(array)
    cnp.PyArray_UpdateFlags(array, cnp.NPY_ARRAY_UPDATE_ALL)
    return array
