/* The reader's hot loops, and two calls that Python's library lacks. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "batch.h"
#include "values.h"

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

static PyObject *describe_batch(const struct batch *batch)
{
    PyObject *groups = PyList_New(batch->group_count);

    for (size_t index = 0; groups && index < batch->group_count; index++) {
        const struct group *group = &batch->groups[index];
        unsigned long long size = 0;

        for (size_t member = 0; member < group->count; member++)
            size += group->members[member].size;
        PyObject *item = Py_BuildValue("y#KKy#", group->head, (Py_ssize_t)group->header.size,
                                       (unsigned long long)group->head_at, size, group->members,
                                       (Py_ssize_t)(group->count * sizeof(struct extent)));
        if (item)
            PyList_SET_ITEM(groups, index, item);
        else
            Py_CLEAR(groups);
    }
    return Py_BuildValue("Ky#N", (unsigned long long)batch->end, batch->kept,
                         (Py_ssize_t)batch->kept_size, groups);
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    const char *wanted;
    Py_ssize_t start, end, table_size, time_at;

    if (!PyArg_ParseTuple(args, "inny#n", &descriptor, &start, &end, &wanted, &table_size,
                          &time_at))
        return NULL;
    if (start < 0 || start > end || table_size != TABLE_SIZE) {
        PyErr_SetString(PyExc_ValueError, "the start or the table is out of range");
        return NULL;
    }
    struct batch *batch = PyMem_Malloc(sizeof *batch);
    if (!batch)
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    scan_batch(batch, descriptor, start, end, wanted, time_at);
    Py_END_ALLOW_THREADS
    PyObject *result = describe_batch(batch);
    PyMem_Free(batch);
    return result;
}

/* How many bytes were read, or -1. */
static ssize_t gather(int descriptor, const char *extents, size_t count, size_t passed, char *into,
                      size_t size)
{
    size_t done = 0;

    for (size_t index = 0; index < count && done < size; index++) {
        struct extent extent;

        memcpy(&extent, extents + index * sizeof extent, sizeof extent);
        if (passed >= extent.size) {
            passed -= extent.size;
            continue;
        }
        size_t part = Py_MIN(extent.size - passed, size - done);
        ssize_t got = pread(descriptor, into + done, part, extent.start + passed);
        if (got < 0)
            return -1;
        done += got;
        if ((size_t)got < part)
            break;
        passed = 0;
    }
    return done;
}

static PyObject *read_extents(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    const char *extents;
    Py_ssize_t length, passed, done;
    Py_buffer into;

    if (!PyArg_ParseTuple(args, "iy#nw*", &descriptor, &extents, &length, &passed, &into))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = gather(descriptor, extents, length / sizeof(struct extent), passed, into.buf, into.len);
    Py_END_ALLOW_THREADS
    PyObject *result = done < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromSsize_t(done);
    PyBuffer_Release(&into);
    return result;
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
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.reader._native.MappedFile",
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
    {"unpack_values", unpack_values, METH_VARARGS, NULL},
    {"index_values", index_values, METH_VARARGS, NULL},
    {"find_result", find_result, METH_VARARGS, NULL},
    {"skip_records", skip_records, METH_VARARGS, NULL},
    {"scan_batch", scan, METH_VARARGS, NULL},
    {"read_extents", read_extents, METH_VARARGS, NULL},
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
