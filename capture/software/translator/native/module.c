/* The Python face of the translator's inner loop. _native.pyi documents it. */
#include "explore.h"

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *templates, *table;

    if (!PyArg_ParseTuple(args, "O!SII", &PyList_Type, &templates, &table, &layout.trap,
                          &layout.table))
        return NULL;
    for (int name = 0; name < TEMPLATES; name++) {
        struct template *t = &layout.templates[name];
        PyObject *fields = PyList_GetItem(templates, name);
        const char *code;
        Py_ssize_t size;

        if (!fields ||
            !PyArg_ParseTuple(fields, "y#iiiiiiii", &code, &size, &t->path, &t->link, &t->address,
                              &t->negated, &t->jump, &t->cache, &t->origin, &t->second_origin))
            return NULL;
        if (size > (Py_ssize_t)sizeof t->code)
            return PyErr_Format(PyExc_ValueError, "template %d is too long", name);
        memcpy(t->code, code, t->size = size);
    }
    Py_XSETREF(kinds, Py_NewRef(table));
    Py_RETURN_NONE;
}

/* An O& converter from cache.py's Workspace. The cache keeps its memory mapped meanwhile. */
static int to_assembler(PyObject *workspace, void *result)
{
    struct assembler *a = result;
    Py_buffer memory;

    *a = (struct assembler){0};
    if (!PyArg_ParseTuple(workspace, "w*IO!O!O!YYI", &memory, &a->used, &PyDict_Type, &a->blocks,
                          &PyDict_Type, &a->links, &PyDict_Type, &a->landings, &a->pieces,
                          &a->paths, &a->first_path))
        return 0;
    a->memory = memory.buf;
    a->size = memory.len;
    PyBuffer_Release(&memory);
    return 1;
}

static PyObject *translate(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct assembler a;
    struct source source;
    unsigned long long ip;
    unsigned budget;
    PyObject *beyond;

    if (!PyArg_ParseTuple(args, "O&(Oy#KOO)KIO!", to_assembler, &a, &source.decoder, &source.code,
                          &source.size, &source.address, &source.born, &source.may_store, &ip,
                          &budget, &PyList_Type, &beyond))
        return NULL;
    explore(&a, &source, ip, budget, beyond);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(a.used);
}

static PyObject *land(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct assembler a;
    unsigned long long ip;

    if (!PyArg_ParseTuple(args, "O&K", to_assembler, &a, &ip))
        return NULL;
    if (a.used + LARGEST_TRANSLATION <= a.size)
        add_landing(&a, ip);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(a.used);
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct assembler a;

    if (!PyArg_ParseTuple(args, "O&", to_assembler, &a))
        return NULL;
    begin(&a, MISS, 0);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"start", start, METH_VARARGS, NULL},
    {"translate", translate, METH_VARARGS, NULL},
    {"add_landing", land, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "ptcap.capture.software.translator._native",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return explore_init() ? PyModule_Create(&definition) : NULL;
}
