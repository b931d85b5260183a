cdef double running_time(double now) noexcept
