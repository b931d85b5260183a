cdef int find_ties(list arguments, bint paired) except -1
