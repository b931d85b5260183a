"""What an array says of itself, beyond the one interface through which its memory was found."""

from cpython.buffer cimport PyObject_CheckBuffer
from libc.stdint cimport uint64_t

from dlpack cimport DL_COPIED, DL_READ_ONLY, DLExchange, DLVersioned

import numpy as np

from anycomm._errors import is_interruption

cdef tuple INTERFACES = ("__array_interface__", "__cuda_array_interface__")


cdef int check_meaning(object array) except -1:
    """Refuse an array whose buffer is only a part of its values.

    The libraries of masks and of units share no base class, but they agree on these names.
    """
    mask = getattr(array, "mask", None)
    if mask is not None and not callable(mask) and np.any(mask):
        raise TypeError(
            f"this {type(array).__name__} has masked elements, and only its data would travel; "
            "pass filled(), or its data and its mask one by one, or use the object calls"
        )
    for name in ("unit", "units"):
        unit = getattr(array, name, None)
        if unit is not None and not callable(unit) and str(unit) not in ("", "dimensionless"):
            raise TypeError(
                f"this {type(array).__name__} has the unit {unit}, and only its numbers would "
                "travel; pass them in a unit that all ranks agree on, or use the object calls"
            )
    return 0


cdef bint has_own_interfaces(object array_type) except -1:
    """False for a type whose interfaces are all ndarray's, and so all repeat its flags."""
    if not issubclass(array_type, np.ndarray):
        return True
    for name in (*INTERFACES, "__buffer__"):
        if getattr(array_type, name, None) is not getattr(np.ndarray, name, None):
            return True
    return False


cdef bint says_read_only(object array, DLExchange *exchange, bint unflagged) except -1:
    """Whether any interface forbids a write. `unflagged`: its DLPack capsule has no flags."""
    answers = [ask(buffer_flag, array)] if PyObject_CheckBuffer(array) else []
    for name in INTERFACES:
        answers.append(ask(interface_flag, array, name))
    if exchange != NULL and exchange.export_managed != NULL:
        answers.append(exchange_flag(array, exchange))
    # JAX's bfloat16 has no buffer, and so only its conversion to NumPy tells.
    if unflagged and False not in answers and hasattr(array, "__array__"):
        answers.append(ask(conversion_flag, array))
    return True in answers


def ask(question, *arguments):
    """None from an interface that declines this array, as for its dtype or its device."""
    try:
        return question(*arguments)
    except Exception as error:
        if is_interruption(error):
            raise
        return None


def buffer_flag(array):
    return memoryview(array).readonly


def interface_flag(array, name):
    interface = getattr(array, name, None)
    data = None if interface is None else interface.get("data")
    if data is None:
        return None
    return bool(data[1]) if isinstance(data, tuple) else buffer_flag(data)


def conversion_flag(array):
    return not np.asarray(array).flags.writeable


cdef bint exchange_flag(object array, DLExchange *exchange) except -1:
    cdef DLVersioned *managed
    exchange.export_managed(<void *>array, &managed)
    cdef uint64_t flags = managed.flags
    if managed.deleter != NULL:
        managed.deleter(managed)
    return flags & (DL_READ_ONLY | DL_COPIED) != 0
