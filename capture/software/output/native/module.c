/* The Python face of the encoder. _native.pyi documents it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "encoder.h"

#define MOST_CALLS (1 << 20)        /* beyond which their slots are forgotten */
#define WORTH_UNLOCKING (128 << 10) /* bytes of log, which take longer than passing the GIL on */

static PyObject *new_encoder(PyObject *Py_UNUSED(module), PyObject *args)
{
    int timed, compress_returns, filtered;
    unsigned long long written;

    if (!PyArg_ParseTuple(args, "pppK", &timed, &compress_returns, &filtered, &written))
        return NULL;
    struct encoder encoder = {
        .timed = timed,
        .most_known_calls = compress_returns ? RETURN_DEPTH : 0,
        .filtered = filtered,
        .state.tnt = NO_OUTCOMES,
        .written = written,
    };

    return PyByteArray_FromStringAndSize((const char *)&encoder, sizeof encoder);
}

/* The calls are at the end of the encoder, which grows with them. */
static bool make_room_for_calls(PyObject *array)
{
    struct encoder *encoder = (struct encoder *)PyByteArray_AS_STRING(array);
    size_t size = PyByteArray_GET_SIZE(array);

    if (size < sizeof *encoder ||
        size != sizeof *encoder + encoder->capacity * sizeof(struct call)) {
        PyErr_SetString(PyExc_TypeError, "the encoder did not come from new_encoder");
        return false;
    }
    if (encoder->depth > MOST_CALLS)
        encoder->depth = 0;
    if (encoder->capacity > encoder->depth + SPARE_CALLS)
        return true;
    size_t capacity = 2 * (encoder->depth + SPARE_CALLS);

    if (PyByteArray_Resize(array, sizeof *encoder + capacity * sizeof(struct call)))
        return false;
    encoder = (struct encoder *)PyByteArray_AS_STRING(array);
    if (!encoder->capacity)
        encoder->calls[0] = base_at(0);
    encoder->capacity = capacity;
    return true;
}

static PyObject *run(struct encoder *encoder, struct job *job)
{
    const uint8_t *log = job->log;

    if (job->values.state)
        begin_block(&job->values, encoder->written);
    PyThreadState *thread = job->log_end - log >= WORTH_UNLOCKING ? PyEval_SaveThread() : NULL;
    ptrdiff_t size = encode_log(encoder, job);

    if (thread)
        PyEval_RestoreThread(thread);
    if (size < 0)
        return PyErr_Format(PyExc_ValueError, "the program overwrote its log of branches");
    if (job->pointers.failed)
        return PyErr_NoMemory();
    return Py_BuildValue(
        "nnNN", job->log - log, size,
        PyBytes_FromStringAndSize((char *)job->pointers.words,
                                  job->pointers.count * sizeof(uint64_t)),
        PyBytes_FromStringAndSize((char *)job->values.block, end_block(&job->values)));
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer log, ranges, packets, values;
    PyObject *encoder, *result = NULL;

    if (!PyArg_ParseTuple(args, "Yy*y*w*w*", &encoder, &log, &ranges, &packets, &values))
        return NULL;
    struct job job = {
        .ranges = ranges.buf,
        .range_count = ranges.len / sizeof(struct range),
        .log = log.buf,
        .log_end = (const uint8_t *)log.buf + log.len,
        .packets = packets.buf,
        .packets_end = (uint8_t *)packets.buf + packets.len,
    };
    struct models models;

    if (values.len == sizeof(struct values))
        job.values =
            (struct value_job){values.buf, malloc(room_for_records(log.len)), .models = &models};
    if (job.values.state && !job.values.block)
        PyErr_NoMemory();
    else if (make_room_for_calls(encoder))
        result = run((struct encoder *)PyByteArray_AS_STRING(encoder), &job);
    free(job.pointers.words);
    free(job.values.block);
    PyBuffer_Release(&values);
    PyBuffer_Release(&log);
    PyBuffer_Release(&ranges);
    PyBuffer_Release(&packets);
    return result;
}

static PyObject *births_in(PyObject *Py_UNUSED(module), PyObject *argument)
{
    Py_buffer log;
    uint64_t born, last = 0;
    uint32_t word;

    if (PyObject_GetBuffer(argument, &log, PyBUF_SIMPLE))
        return NULL;
    PyObject *found = PySet_New(NULL);

    for (Py_ssize_t at = 0; found && at + LONG_SIZE <= log.len; at += entry_size(word)) {
        memcpy(&word, (const uint8_t *)log.buf + at, sizeof word);
        memcpy(&born, (const uint8_t *)log.buf + at + sizeof word, sizeof born);
        if (!entry_size(word))
            break;
        if (kind_of(word) != LOG_BORN || born == last)
            continue;
        PyObject *number = PyLong_FromUnsignedLongLong(last = born);

        if (!number || PySet_Add(found, number))
            Py_CLEAR(found);
        Py_XDECREF(number);
    }
    PyBuffer_Release(&log);
    return found;
}

static PyMethodDef methods[] = {
    {"new_encoder", new_encoder, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"births_in", births_in, METH_O, NULL},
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

    if (module && (PyModule_AddIntMacro(module, PSB_PERIOD) < 0 ||
                   PyModule_AddIntConstant(module, "VALUES_SIZE", sizeof(struct values)) < 0))
        Py_CLEAR(module);
    return module;
}
