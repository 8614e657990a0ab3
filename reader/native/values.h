/* Walks the records of --values. _native.pyi documents these, and session/values.py reads them. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *index_values(PyObject *module, PyObject *args);
PyObject *find_result(PyObject *module, PyObject *args);
PyObject *unpack_values(PyObject *module, PyObject *args);
