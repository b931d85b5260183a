"""Arithmetic on host memory. It is a module of its own, so that only it is optimised for that."""

cdef extern from "reduce.h":
    size_t dtype_size(int dtype)
    void reduce(char *out, const char **sources, int count, size_t nbytes, int dtype, int how)
    void divide_elements "divide"(void *data, size_t count, int dtype, int by)


cdef void combine(
    char *out, const char *first, const char *second, size_t nbytes, int code, int reduction
) noexcept:
    """`out` may be either operand. The dtype is not bool or complex."""
    cdef const char *sources[2]
    sources[0], sources[1] = first, second
    reduce(out, sources, 2, nbytes, code, reduction)


cdef void divide(char *data, size_t nbytes, int code, int divisor) noexcept:
    """For float32 and float64."""
    divide_elements(data, nbytes // dtype_size(code), code, divisor)
