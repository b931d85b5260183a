cimport cython

from anycomm._core.view cimport View

cdef enum:
    INLINE_BYTES = 32 << 10  # for a smaller array, a message of its own costs more than a copy

# What the receiver makes of memory that was set aside.
cdef enum Role:
    ARRAY
    ARRAY_WITH_GRAD
    BYTES
    BYTEARRAY
    REPEAT  # it holds the position of an earlier one

cdef enum:
    OWN_FRAMEWORK = 0x80  # added to a Role: `arrays=` does not apply


@cython.final
cdef class TypeInfo:
    cdef bytes framework  # None unless it is an array
    cdef bint has_hook


@cython.final
cdef class Packer:
    # Only the thread that has taken it uses it.
    cdef object dump, clear_memo, token
    cdef list chunks  # of the pickle
    cdef list views, details  # what was set aside; each one's framework and Role
    cdef list borrowed  # the positions of the views that are copied if a hook runs
    cdef dict buffers  # by id: each PickleBuffer that was set aside, and its position
    cdef list reductions, scopes  # those that are being written, outermost first

    cdef object reduce_array(self, obj, TypeInfo info)
    cdef object reduce_itself(self, obj, int scope)
    cdef int scope(self) except -1
    cdef int set_aside(self, View view, bytes framework, int role) except -1
    cdef int copy_borrowed(self, Py_ssize_t least_bytes) except -1
    cdef int clear(self) except -1
