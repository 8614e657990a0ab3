/* The Python face of the encoder. _native.pyi documents it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "encoder.h"

static PyObject *new_encoder(PyObject *Py_UNUSED(module), PyObject *args)
{
    int timed, compress_returns, filtered;

    if (!PyArg_ParseTuple(args, "ppp", &timed, &compress_returns, &filtered))
        return NULL;
    struct encoder encoder = {
        .timed = timed,
        .compress_returns = compress_returns,
        .filtered = filtered,
    };

    return PyByteArray_FromStringAndSize((const char *)&encoder, sizeof encoder);
}

static PyObject *run(struct encoder *encoder, struct job *job)
{
    enum outcome outcome;
    PyObject *packets = NULL;

    Py_BEGIN_ALLOW_THREADS
    outcome = encode_log(encoder, job);
    Py_END_ALLOW_THREADS
    if (outcome == NO_MEMORY)
        PyErr_NoMemory();
    else if (outcome == BAD_LOG)
        PyErr_SetString(PyExc_ValueError, "the program overwrote its log of branches");
    else
        packets = PyBytes_FromStringAndSize((const char *)job->packets, job->size);
    free(job->packets);
    return packets;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer encoder, paths, log, ranges;
    PyObject *packets = NULL;

    if (!PyArg_ParseTuple(args, "w*y*y*y*", &encoder, &paths, &log, &ranges))
        return NULL;
    struct job job = {
        .paths = paths.buf,
        .path_count = paths.len / sizeof(struct path),
        .ranges = ranges.buf,
        .range_count = ranges.len / sizeof(struct range),
        .log = log.buf,
        .log_end = (const uint8_t *)log.buf + log.len,
    };

    if (encoder.len == sizeof(struct encoder))
        packets = run(encoder.buf, &job);
    else
        PyErr_SetString(PyExc_TypeError, "the encoder did not come from new_encoder");
    PyBuffer_Release(&encoder);
    PyBuffer_Release(&paths);
    PyBuffer_Release(&log);
    PyBuffer_Release(&ranges);
    return packets;
}

static PyMethodDef methods[] = {
    {"new_encoder", new_encoder, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "ptcap.capture.software.output._native",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);

    if (module && PyModule_AddIntMacro(module, PSB_PERIOD) < 0)
        Py_CLEAR(module);
    return module;
}
