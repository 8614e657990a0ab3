/* The functions of the module, which _native.pyi describes. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

PyObject *line_sequences(PyObject *module, PyObject *program);
PyObject *link_libdw(PyObject *module, PyObject *handle);
PyObject *function_ranges(PyObject *module, PyObject *unit);
PyObject *inlined_copies(PyObject *module, PyObject *function);

/* A growing array. */
typedef struct {
    void *items;
    size_t count, capacity;
} Array;

/* False, with MemoryError set, if there is no room. */
bool append(Array *array, const void *item, size_t size);
