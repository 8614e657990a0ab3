/* What Python cannot promise or reach: ordered access to a ring's control page, and the TSC. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <x86intrin.h>

/* The aligned word at `offset` in `page`, or NULL with an exception set. */
static uint64_t *word_at(const Py_buffer *page, Py_ssize_t offset)
{
    if (offset < 0 || offset > page->len - 8 || ((uintptr_t)page->buf + offset) % 8) {
        PyErr_SetString(PyExc_ValueError, "no aligned word is at that offset");
        return NULL;
    }
    return (uint64_t *)((char *)page->buf + offset);
}

static PyObject *load_acquire(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *value = NULL;
    Py_ssize_t offset;
    Py_buffer page;
    uint64_t *word;

    if (!PyArg_ParseTuple(arguments, "y*n", &page, &offset))
        return NULL;
    if ((word = word_at(&page, offset)))
        value = PyLong_FromUnsignedLongLong(__atomic_load_n(word, __ATOMIC_ACQUIRE));
    PyBuffer_Release(&page);
    return value;
}

static PyObject *store_release(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    unsigned long long value;
    Py_ssize_t offset;
    Py_buffer page;
    uint64_t *word;

    if (!PyArg_ParseTuple(arguments, "w*nK", &page, &offset, &value))
        return NULL;
    if ((word = word_at(&page, offset)))
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
    PyBuffer_Release(&page);
    return word ? Py_NewRef(Py_None) : NULL;
}

static PyObject *read_tsc(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    return PyLong_FromUnsignedLongLong(__rdtsc());
}

static PyMethodDef functions[] = {
    {"load_acquire", load_acquire, METH_VARARGS, NULL},
    {"store_release", store_release, METH_VARARGS, NULL},
    {"read_tsc", read_tsc, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ptcap.capture.host._native",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModuleDef_Init(&definition);
}
