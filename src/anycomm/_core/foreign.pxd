from dlpack cimport DLExchange

cdef int check_meaning(object array) except -1
cdef bint has_own_interfaces(object array_type) except -1
cdef bint says_read_only(object array, DLExchange *exchange, bint unflagged) except -1
