cimport cython
from libc.stdint cimport int64_t
from span cimport Layout, Span

from anycomm._core.buffer cimport Buffer
from anycomm._core.results cimport frozen

cdef enum:
    INLINE_DIMS = 4
    MOST_DIMS = 64


# What the rules for arguments need of an array. It is valid as long as its holder is, which is
# the array itself if that is a contiguous ndarray, and otherwise its View.
cdef struct Array:
    Span span
    int ndim, code
    int64_t *dims
    int64_t *strides  # may be NULL if it is contiguous
    void *device
    bint readonly
    bint ordinary  # it is on the host, and no stand-in


@cython.final
cdef class ArrayKind:
    cdef readonly object name, adapter, memory
    cdef object export, written, as_strided
    cdef object freeze  # if it is immutable
    cdef object is_lazy, all_written  # an adapter's shortcuts for many arrays
    cdef readonly bint is_container  # and so no array
    cdef void *exchange
    cdef dict devices  # by index
    cdef bint device_only  # its framework has no arrays on the host
    cdef bint unclaimed  # it is no ndarray itself, and no plugin answers for what it means
    cdef bint ask_before_writing  # another of its interfaces may call it read-only


@cython.final
cdef class View:
    cdef readonly object array, given, device
    cdef readonly ArrayKind kind
    cdef readonly int64_t nbytes
    cdef readonly bint contiguous, readonly, stands_in
    cdef bint unflagged  # it was read from a DLPack capsule that can't say read-only
    cdef object owner
    cdef object freeze, like  # of a new array that is to become an immutable one
    cdef char *data
    cdef int ndim, code
    cdef int64_t *dims
    cdef int64_t *strides  # in bytes
    cdef int64_t[2 * INLINE_DIMS] inline_layout
    cdef Layout layout

    cdef int set_ndim(self, int ndim) except -1
    cdef Buffer as_buffer(self, int code)
    cdef void copy_flat(self, char *flat, bint packing) noexcept
    cdef void describe(self, Array *found) noexcept


cpdef object interned(device)
cpdef ArrayKind kind_of(object array)
cdef bint describe_plain(object array, Array *found) noexcept
cdef View read(object array)
cpdef View view_of(object array)
cdef View given_layout(View view)
cdef void prefer_huge_pages(View view) noexcept
cdef View empty(object adapter, int ndim, int64_t *dims, int code, object device)
cdef object empty_like(object holder, int ndim, int64_t *dims, Array *found)
cpdef int pack(Buffer flat, View view) except -1
cpdef int unpack(View view, Buffer flat) except -1


cdef inline bint is_container(object argument) except -1:
    return argument is not None and kind_of(argument).is_container


cdef inline View view_in(object holder):
    return <View>holder if type(holder) is View else read(holder)


cdef inline bint is_replacement(object holder) noexcept:
    """Whether it is written in place of an immutable array."""
    return type(holder) is View and (<View>holder).freeze is not None


cdef inline object to_write(object holder):
    """The result: the caller's array, whose framework is told of the write, or a Deferred."""
    if type(holder) is not View:
        return holder
    if (<View>holder).freeze is not None:
        return frozen((<View>holder).freeze, (<View>holder).array, (<View>holder).like)
    if (<View>holder).kind.written is not None:
        (<View>holder).kind.written((<View>holder).given)
    return (<View>holder).given
