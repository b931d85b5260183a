"""The status with which the process is exiting, which Python doesn't tell an exit handler.

A failing rank must not wait for the others as a healthy one does.
"""

import ctypes
import functools
import gc
import signal
import sys
import threading

from anycomm._runtime import sys_exit

_requested: int | None = None


def current() -> int:
    """Negative for a death by that signal, which is how Python ends after Ctrl-C."""
    if _requested is not None:
        return _requested
    if (error := uncaught()) is None:
        return 0
    return -signal.SIGINT if type(error) is KeyboardInterrupt else 1


def uncaught() -> BaseException | None:
    """The exception that has ended the program. Prompts and pytest note theirs there too."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value


@functools.cache
def watch() -> None:
    """No hook sees the SystemExit that ends a program, but the interpreter asks for its `code`.

    It alone does that with no Python frame on the stack. The attribute otherwise acts as before.
    """
    slot = vars(SystemExit)["code"]

    def get_code(error: SystemExit) -> object:
        global _requested
        code = slot.__get__(error)
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            _requested = code & 0xFF if isinstance(code, int) else int(code is not None)
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(get_code, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    sys_exit.raise_instances()
