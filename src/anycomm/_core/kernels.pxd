cdef void combine(
    char *out, const char *first, const char *second, size_t nbytes, int code, int reduction
) noexcept
cdef void divide(char *data, size_t nbytes, int code, int divisor) noexcept
