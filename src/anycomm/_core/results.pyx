"""Results that can be made only once their call has finished: scalars and immutable arrays."""

cimport cython
cimport numpy as cnp

import numpy as np

cnp.import_array()

cdef object new_ndarray = np.array, NUMPY_SCALAR = np.generic
cdef object INT64 = np.dtype("int64")


@cython.final
cdef class Deferred:
    """The thread that waits for the call makes it, so an error in that is this rank's alone."""

    cdef object resolve(self):
        function, arguments = self.function, self.arguments
        if function is not None:
            value = function(*arguments)
            if self.function is not None:  # else another thread was quicker
                self.value, self.function, self.arguments = value, None, None
        return self.value


def _freeze_one(freeze, array, like):
    return freeze([array], [like])[0]


cdef object freeze_one = _freeze_one


cdef Deferred frozen(object freeze, object array, object like):
    """The value for a new array, from an adapter's `freeze`."""
    return deferred(freeze_one, (freeze, array, like))


cpdef list resolve_each(list results):
    """A framework gets all its arrays at once, which may be much quicker."""
    cdef dict batches = {}
    cdef list values = results.copy(), batch
    for index, result in enumerate(results):
        if type(result) is Deferred and (<Deferred>result).function is freeze_one:
            freeze, array, like = (<Deferred>result).arguments
            batch = batches.get(freeze) or batches.setdefault(freeze, [[], [], []])
            batch[0].append(index), batch[1].append(array), batch[2].append(like)
        else:
            values[index] = resolved(result)
    for freeze, (indices, arrays, likes) in batches.items():
        for index, value in zip(indices, freeze(arrays, likes)):
            values[index] = value
    return values


cdef object deferred_list(list results):
    """The list itself, unless one of its items is deferred."""
    for result in results:
        if type(result) is Deferred:
            return deferred(resolve_each, (results,))
    return results


def scalar_as_array(scalar):
    """A Python int is an int64 whatever its size, so that the ranks agree on its dtype."""
    if not isinstance(scalar, int) or type(scalar) is bool:
        return new_ndarray(scalar)
    if not -2**63 <= scalar < 2**63:
        raise TypeError("this int doesn't fit int64; pass a float, or use the object calls")
    return new_ndarray(scalar, INT64)


cpdef array_as_scalar(cnp.ndarray array, like):
    """Of the kind of `like`: Python's or NumPy's. Gathered scalars stay an array."""
    if cnp.PyArray_NDIM(array):
        return array
    return array[()] if isinstance(like, NUMPY_SCALAR) else array.item()


def arrays_as_scalars(list arrays, list likes):
    return [array_as_scalar(arrays[index], likes[index]) for index in range(len(arrays))]
