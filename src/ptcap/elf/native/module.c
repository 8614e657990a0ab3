/* The loops of reading DWARF that are too hot for Python. */
#include "native.h"

bool append(Array *array, const void *item, size_t size)
{
    if (array->count == array->capacity) {
        size_t capacity = 2 * array->capacity + 64;
        void *grown = PyMem_Realloc(array->items, capacity * size);
        if (!grown)
            return PyErr_NoMemory();
        *array = (Array){grown, array->count, capacity};
    }
    memcpy((char *)array->items + array->count++ * size, item, size);
    return true;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"line_sequences", line_sequences, METH_O, NULL},
        {"link_libdw", link_libdw, METH_O, NULL},
        {"function_ranges", function_ranges, METH_O, NULL},
        {"inlined_copies", inlined_copies, METH_O, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ptcap.elf._native",
                                     .m_size = -1, .m_methods = functions};
    return PyModule_Create(&definition);
}
