/* Blocks of the commonest 64-bit instructions, which are most of any program.
 *
 * This only spares a call into Python for each block. Whatever it is not sure of goes to x86.py,
 * and the tests hold it to the same answers.
 */
#pragma once

#include "graph.h"

typedef struct {
    uint8_t lengths[LONGEST_BLOCK];
    size_t count;
    unsigned ending;
    int64_t distance; /* from the block's start, of a direct branch's target */
} Scan;

/* The instructions that start before `limit`, up to a branch. False if any is not known. */
bool scan_common(const uint8_t *code, size_t size, size_t limit, Scan *scan);
