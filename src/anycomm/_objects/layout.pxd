from anycomm._core.view cimport View

cdef tuple strides_on_arrival(View view)
cdef object in_memory_order(View view, tuple strides)
cdef object restride(object array, tuple shape, tuple strides)
