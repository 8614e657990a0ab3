/* How often blocks and edges ran. */
#pragma once

#include "graph.h"

/* What is counted of one block without a search. */
typedef struct {
    Block *block;
    uint64_t exits[2]; /* passes through all of it, to each of its `next` */
    uint64_t others;   /* passes to anywhere else */
    uint64_t *runs;    /* how often each of its runs was taken, once it is warm */
} Row;

typedef struct {
    Buffer rows;
    bool has_runs;
    Table parts; /* by block, and how many instructions of it ran before an interruption */
    Table edges; /* those that no row holds: by block, and by target with a bit for `taken` */
} Counts;

void counts_free(Counts *counts);
/* Move the counts into a Python object, which keeps `graphs` alive. */
PyObject *counts_take(Counts *counts, PyObject *graphs);

/* Flows share blocks, so a block's `row` is only a hint. Where another flow has changed it, the
 * block gets a second row. */
static ALWAYS_INLINE Row *row_of(Counts *counts, Block *block)
{
    Row *row = (Row *)((uintptr_t)counts->rows.data + block->row); /* there may be no data yet */

    if (__builtin_expect(block->row < counts->rows.size && row->block == block, 1))
        return row;
    block->row = counts->rows.size;
    row = buffer_add(&counts->rows, sizeof *row);
    *row = (Row){.block = block};
    return row;
}

/* The first `count` instructions of a block ran. */
static inline void count_range(Counts *counts, Block *block, unsigned count)
{
    if (count == block->count)
        row_of(counts, block)->others++;
    else
        ++*table_at(&counts->parts, (uintptr_t)block, count);
}

static inline bool has_edges(const Block *block)
{
    return block->ending >= ENDS_JUMP && block->ending <= ENDS_INDIRECT_CALL;
}

static inline void count_edge(Counts *counts, Block *source, Block *target, bool taken)
{
    if (source->ending <= ENDS_CONDITIONAL && source->next[taken] == target) {
        Row *row = row_of(counts, source);
        row->exits[taken]++;
        row->others--; /* where count_range put it: only the sum means anything */
    } else if (has_edges(source)) {
        ++*table_at(&counts->edges, (uintptr_t)source, (uintptr_t)target | taken);
    }
}
