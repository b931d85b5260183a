/* Makes one of the calling thread's allocations through Python fail. */
#include <Python.h>

static PyMemAllocatorEx real[2];
static __thread long countdown; /* 0 if none is to fail */

static int fails(void) { return countdown && !--countdown; }

static void *failing_malloc(void *context, size_t nbytes) {
    PyMemAllocatorEx *next = context;
    return fails() ? NULL : next->malloc(next->ctx, nbytes);
}

static void *failing_calloc(void *context, size_t count, size_t nbytes) {
    PyMemAllocatorEx *next = context;
    return fails() ? NULL : next->calloc(next->ctx, count, nbytes);
}

static void *plain_realloc(void *context, void *memory, size_t nbytes) {
    PyMemAllocatorEx *next = context;
    return next->realloc(next->ctx, memory, nbytes);
}

static void plain_free(void *context, void *memory) {
    PyMemAllocatorEx *next = context;
    next->free(next->ctx, memory);
}

void install(void) {
    PyMemAllocatorDomain domains[] = {PYMEM_DOMAIN_MEM, PYMEM_DOMAIN_OBJ};
    for (int at = 0; at < 2; at++) {
        PyMem_GetAllocator(domains[at], &real[at]);
        PyMemAllocatorEx failing = {&real[at], failing_malloc, failing_calloc, plain_realloc,
                                    plain_free};
        PyMem_SetAllocator(domains[at], &failing);
    }
}

/* Calls `function`, whose `nth` allocation fails. Appends to `fired` if there were that many. The
   last of `values` go with the keywords `names`; passing them so takes no allocation of its own. */
PyObject *call_failing(PyObject *function, PyObject *values, PyObject *names, long nth,
                       PyObject *fired) {
    size_t positional = (size_t)(PyTuple_GET_SIZE(values) - PyTuple_GET_SIZE(names));
    countdown = nth;
    PyObject *result =
        PyObject_Vectorcall(function, &PyTuple_GET_ITEM(values, 0), positional, names);
    int reached = !countdown;
    countdown = 0;
    if (reached) PyList_Append(fired, Py_True);
    return result;
}
