/* The hot loops of the answers. _native.pyi describes them. */
#include "../../decode/native/containers.h"

extern PyTypeObject CensusType;

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ptcap.answers._native",
                                     .m_size = -1};
    PyObject *module = PyModule_Create(&definition);

    if (module && PyModule_AddType(module, &CensusType))
        Py_CLEAR(module);
    return module;
}
