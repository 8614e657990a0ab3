/* Reads blocks with iced-x86, and translates those that a thread is about to need. */
#pragma once
#include "counting.h"

/* A stretch of the program's code: the fields of unit.py's Code. */
struct source {
    PyObject *decoder;
    PyObject *kinds; /* bytes: an enum kind for each of iced's codes */
    const uint8_t *code;
    Py_ssize_t size;
    unsigned long long address;
    PyObject *born;      /* an int, or a function of a block's size that returns one */
    PyObject *may_store; /* a function of an instruction, or None if the code cannot change */
    PyObject *entries, *results; /* the fields of Hooks */
    PyObject *slot_of;           /* None, or a function that gives the slot of a stub, or else 0 */
    struct counting counting;    /* its `covered` is NULL unless the unit is a counting one */
};

/* An address to translate, and whether an indirect branch will lead to it. */
struct place {
    uint64_t ip;
    bool needs_landing;
};

bool explore_init(void);

/* Fills in `next`, whose ip is set. False if it reads a flag, or cannot be translated from here. */
bool ignores_flags(struct unit *unit, const struct source *source, struct instruction *next);

/*
 * Translates the block at `place`, then those that it can lead to within `source`, `budget` in all.
 * Likely places outside `source` are added to the list `beyond`.
 */
void explore(struct unit *unit, const struct source *source, struct place place, unsigned budget,
             PyObject *beyond);
