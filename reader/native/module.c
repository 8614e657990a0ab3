/* The reader's hot loop, and two calls that Python's library lacks. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

/* struct perf_event_header */
struct header {
    uint32_t type;
    uint16_t misc;
    uint16_t size;
};

enum { TABLE_SIZE = 256, LAST_TYPE = 0xffff };

static size_t skip(const char *records, size_t length, size_t at, const char *wanted)
{
    struct header header;

    while (length - at >= sizeof header) {
        memcpy(&header, records + at, sizeof header);
        if (header.size < sizeof header || header.size > length - at || header.type > LAST_TYPE)
            break;
        if (wanted[header.type < TABLE_SIZE ? header.type : TABLE_SIZE - 1])
            break;
        at += header.size;
    }
    return at;
}

static PyObject *skip_records(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *records, *wanted;
    Py_ssize_t length, at, table_size;

    if (!PyArg_ParseTuple(args, "y#ny#", &records, &length, &at, &wanted, &table_size))
        return NULL;
    if (at < 0 || at > length || table_size != TABLE_SIZE) {
        PyErr_SetString(PyExc_ValueError, "the start or the table is out of range");
        return NULL;
    }
    return PyLong_FromSize_t(skip(records, length, at, wanted));
}

/* Before Python 3.13 each mmap.mmap keeps a descriptor open, and a session can have more streams
 * than a process can have descriptors. */
typedef struct {
    PyObject_HEAD
    void *start;
    Py_ssize_t size;
} MappedFile;

static int mapped_file_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    MappedFile *file = (MappedFile *)self;

    return PyBuffer_FillInfo(view, self, file->start, file->size, 1, flags);
}

static void mapped_file_free(PyObject *self)
{
    MappedFile *file = (MappedFile *)self;

    if (file->start != MAP_FAILED)
        munmap(file->start, file->size);
    PyObject_Free(self);
}

static PyTypeObject MappedFileType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "ptcap.reader._native.MappedFile",
    .tp_basicsize = sizeof(MappedFile),
    .tp_dealloc = mapped_file_free,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = mapped_file_get_buffer},
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

static PyObject *map_file(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    Py_ssize_t size;

    if (!PyArg_ParseTuple(args, "in", &descriptor, &size))
        return NULL;
    MappedFile *file = PyObject_New(MappedFile, &MappedFileType);
    if (!file)
        return NULL;
    file->size = size;
    file->start = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    PyObject *view = file->start == MAP_FAILED ? PyErr_SetFromErrno(PyExc_OSError)
                                               : PyMemoryView_FromObject((PyObject *)file);
    Py_DECREF(file);
    return view;
}

static PyObject *reserve(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    long long offset, size;

    if (!PyArg_ParseTuple(args, "iLL", &descriptor, &offset, &size))
        return NULL;
    return PyBool_FromLong(fallocate(descriptor, FALLOC_FL_KEEP_SIZE, offset, size) == 0);
}

static PyMethodDef methods[] = {
    {"skip_records", skip_records, METH_VARARGS, NULL},
    {"map_file", map_file, METH_VARARGS, NULL},
    {"reserve", reserve, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ptcap.reader._native",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyType_Ready(&MappedFileType) < 0 ? NULL : PyModule_Create(&module);
}
