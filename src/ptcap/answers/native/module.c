/* The hot loops of the answers. _native.pyi describes them. */
#include "../../decode/native/containers.h"

extern PyTypeObject CensusType;
PyObject *compare_paths(PyObject *module, PyObject *arguments);

static PyMethodDef FUNCTIONS[] = {{"compare_paths", compare_paths, METH_VARARGS, NULL}, {0}};

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ptcap.answers._native",
                                     .m_size = -1, .m_methods = FUNCTIONS};
    PyObject *module = PyModule_Create(&definition);

    if (module && PyModule_AddType(module, &CensusType))
        Py_CLEAR(module);
    return module;
}
