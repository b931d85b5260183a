"""Pickles an object, and sets the memory of its arrays aside.

pickle copies an array when it meets it, and here it is only read later. In between, a hook such as
`__getstate__` may overwrite one that an earlier hook gave. So the arrays that hooks give are copied
before the next hook runs. Small ones are too, wherever they came from, since that costs little.
"""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM

from anycomm._core.buffer cimport UINT8, host_buffer, references
from anycomm._core.view cimport ArrayKind, View, kind_of, view_of
from anycomm._objects.layout cimport in_memory_order, restride, strides_on_arrival

import copyreg
import pickle
from collections import OrderedDict
from contextlib import suppress

import numpy as np

from anycomm._arrays.adapters import claimant
from anycomm._arrays.convert import snapshot
from anycomm._errors import is_interruption
from anycomm._objects.hooks import has_hook

cnp.import_array()

cdef extern from "Python.h":
    int clear_list "PyList_SetSlice"(list, Py_ssize_t, Py_ssize_t, void *) except -1

cdef extern from "numpy/arrayobject.h":
    void *PyArray_DESCR(cnp.ndarray)
    void *PyDataType_METADATA(void *)

# What the pickler is in the middle of.
cdef enum:
    IN_HOOK = 1  # what a hook gave
    IN_ITERATOR = 2  # the same, with iterators, which may run the program's code at every item
    IN_ARRAY = 4  # the parts of an array that its framework pickles

cdef object PickleBuffer = pickle.PickleBuffer
cdef tuple CONTAINER_ITERATORS = tuple(
    [type(iter(items)) for items in ([], (), {}.items(), OrderedDict().items())]
)
cdef dict REDUCERS = copyreg.dispatch_table
cdef dict type_infos = {}  # a cache; any thread may fill it, under the GIL


def _same(array):
    """Unpickling puts the rebuilt array where its out-of-band buffer would go."""
    return array


def _rebuild(array, shape, strides, dtype, requires_grad):
    """The same for an array that is not row-major, or whose dtype has metadata."""
    if strides is not None:
        array = restride(array, shape, strides)
    if dtype is not None and cnp.PyArray_CheckExact(array):
        array = array.view(dtype)
    if requires_grad:
        with suppress(NotImplementedError):
            kind_of(array).adapter.require_grad(array)
    return array


class _Pickler(pickle.Pickler):
    """Unlike its base, it can be given a `reducer_override`."""


@cython.final
cdef class TypeInfo:
    def __init__(self, cls):
        framework = claimant(cls)
        self.framework = None if framework is None else framework.name.encode()
        self.has_hook = has_hook(cls)


@cython.final
cdef class Packer:
    """A pickler that sets arrays aside. Making one takes longer than pickling a small object."""

    def __init__(self):
        self.chunks, self.views, self.details, self.borrowed = [], [], [], []
        self.reductions, self.scopes = [], []
        self.token = PickleBuffer(bytearray())
        pickler = _Pickler(self, 5, buffer_callback=self.take_buffer)
        pickler.reducer_override = self.reduce
        self.dump, self.clear_memo = pickler.dump, pickler.clear_memo

    def write(self, chunk, /):
        # A large bytearray comes as itself, and may change.
        self.chunks.append(chunk if type(chunk) is bytes else bytes(chunk))

    def reduce(self, obj, /):
        cdef TypeInfo info = <TypeInfo>type_infos.get(type(obj))
        if info is None:
            info = type_infos[type(obj)] = TypeInfo(type(obj))
        if type(obj) in REDUCERS:
            return self.reduce_itself(obj, IN_HOOK)
        if info.framework is not None:
            return self.reduce_array(obj, info)
        return self.reduce_itself(obj, IN_HOOK) if info.has_hook else NotImplemented

    cdef object reduce_array(self, obj, TypeInfo info):
        cdef ArrayKind kind = kind_of(obj)
        cdef bint is_ndarray = cnp.PyArray_CheckExact(obj)
        cdef View view = exported(obj) if is_ndarray or kind.adapter.is_plain(obj) else None
        if view is None and is_ndarray:
            return NotImplemented if cnp.PyArray_ISWRITEABLE(obj) else reduce_as_writable(obj)
        if view is None:
            return self.reduce_itself(obj, IN_ARRAY | IN_HOOK * info.has_hook)
        cdef bint requires_grad = not is_ndarray and kind.adapter.requires_grad(obj)
        cdef tuple strides = strides_on_arrival(view)
        dtype = obj.dtype if is_ndarray and PyDataType_METADATA(PyArray_DESCR(obj)) else None
        if strides is None and dtype is None:
            self.set_aside(view, info.framework, ARRAY_WITH_GRAD if requires_grad else ARRAY)
            return _same, (self.token,)
        ordered = view if strides is None else view_of(in_memory_order(view, strides))
        self.set_aside(ordered, info.framework, ARRAY)
        return _rebuild, (self.token, view.shape, strides, dtype, requires_grad)

    cdef object reduce_itself(self, obj, int scope):
        """Do what the pickler would, so as to know what comes out of it."""
        if scope & IN_HOOK:
            self.copy_borrowed(0)
        reducer = REDUCERS.get(type(obj))
        reduction = obj.__reduce_ex__(5) if reducer is None else reducer(obj)
        if not isinstance(reduction, tuple):
            return reduction
        cdef list items = list(reduction)
        for iterator in items[3:5]:
            if iterator is not None and not isinstance(iterator, CONTAINER_ITERATORS):
                scope |= IN_ITERATOR
        self.scopes.append(scope | self.scope())
        self.reductions.append(tuple(items))  # a new tuple, for `scope`
        return self.reductions[-1]

    cdef int scope(self) except -1:
        # The pickler's only sign that it has finished a reduction is that it lets go of the tuple.
        while self.scopes:
            if references(PyList_GET_ITEM(self.reductions, len(self.reductions) - 1)) > 1:
                return self.scopes[-1]
            del self.reductions[-1], self.scopes[-1]
        return 0

    def take_buffer(self, buffer, /):
        """False sends it out of band. It arrives as it would in band: as bytes or a bytearray."""
        if buffer is self.token:
            return False
        data = buffer.raw()
        if data.nbytes < INLINE_BYTES:
            return True
        self.buffers = self.buffers or {}
        if id(buffer) in self.buffers:  # pickle remembers only the buffers that it sends in band
            self.set_aside(view_of(np.array(self.buffers[id(buffer)][1])), b"", REPEAT)
        else:
            self.buffers[id(buffer)] = buffer, len(self.views)
            self.set_aside(view_of(data), b"", BYTES if data.readonly else BYTEARRAY)
        return False

    cdef int set_aside(self, View view, bytes framework, int role) except -1:
        cdef int scope = self.scope()
        if scope & IN_ITERATOR:
            view = snapshot(view)
        elif scope & IN_HOOK or view.nbytes < INLINE_BYTES:
            self.borrowed.append(len(self.views))
        self.views.append(view)
        self.details.append((framework, role | OWN_FRAMEWORK if scope & IN_ARRAY else role))
        return 0

    cdef int copy_borrowed(self, Py_ssize_t least_bytes) except -1:
        while self.borrowed:
            position = self.borrowed.pop()
            view = <View>self.views[position]
            if view.nbytes >= least_bytes:
                self.views[position] = snapshot(view)
        return 0

    cdef int clear(self) except -1:
        self.clear_memo()
        clear_list(self.chunks, 0, len(self.chunks), NULL)
        if self.views:
            self.views, self.details, self.borrowed, self.buffers = [], [], [], None
        if self.scopes:
            self.reductions, self.scopes = [], []
        return 0


cdef View exported(object array):
    """None for a dtype of which only the array's framework knows."""
    try:
        return view_of(array)
    except TypeError as error:
        if is_interruption(error):
            raise
        return None


cdef object reduce_as_writable(cnp.ndarray array):
    """NumPy's own reduction of a read-only array, whose buffer would keep it read-only."""
    function, arguments, *rest = array.__reduce_ex__(5)
    if type(arguments[0]) is PickleBuffer:
        memory = host_buffer(<char *>cnp.PyArray_DATA(array), array.nbytes, UINT8, array)
        arguments = (PickleBuffer(memory), *arguments[1:])
    return (function, arguments, *rest)
