"""Has `sys.exit` raise an exception object, which Python 3.11 makes only if something catches it.

The function is changed in place: in `sys.exit(main())` it is looked up before `init` runs.
"""

import sys

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030C0000
    static PyMethodDef exit_definition;
    static _PyCFunctionFast plain_exit;

    static PyObject *exit_with_instance(PyObject *module, PyObject *const *args, Py_ssize_t count) {
        PyObject *kind, *value, *traceback;
        plain_exit(module, args, count);
        PyErr_Fetch(&kind, &value, &traceback);
        PyErr_NormalizeException(&kind, &value, &traceback);
        PyErr_Restore(kind, value, traceback);
        return NULL;
    }

    static void replace_exit(PyObject *function) {
        if (plain_exit || !PyCFunction_CheckExact(function)) return;
        PyMethodDef **definition = &((PyCFunctionObject *)function)->m_ml;
        if ((*definition)->ml_flags != METH_FASTCALL) return; /* the program's own replacement */
        exit_definition = **definition;
        plain_exit = (_PyCFunctionFast)(void (*)(void))exit_definition.ml_meth;
        exit_definition.ml_meth = (PyCFunction)(void (*)(void))exit_with_instance;
        *definition = &exit_definition;
    }
    #else
    #define replace_exit(function)
    #endif
    """
    void replace_exit(object function)


def raise_instances():
    replace_exit(sys.exit)
