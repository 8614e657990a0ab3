/* Reads blocks with iced-x86, and translates those that a thread is about to need. */
#pragma once
#include "block.h"

/* A stretch of the program's code: the fields of cache.py's Source. */
struct source {
    PyObject *decoder;
    const uint8_t *code;
    Py_ssize_t size;
    unsigned long long address;
    PyObject *born;      /* an int, or a function of a block's size that returns one */
    PyObject *may_store; /* a function of an instruction, or None if the code cannot change */
};

extern PyObject *kinds; /* bytes: an enum kind for each of iced's codes */

bool explore_init(void);

/*
 * Translates the block at `ip`, then those that it can lead to within `source`, `budget` in all.
 * Calls and jumps that leave `source` are added to the list `beyond`.
 */
void explore(struct assembler *a, const struct source *source, uint64_t ip, unsigned budget,
             PyObject *beyond);
