/* Counts of ranges and edges, by graph and offset. */
#include "output.h"

typedef struct {
    uint64_t graph, offset, last_offset, size, is_whole, count;
} Range;

typedef struct {
    uint64_t graph, offset, target_graph, target_offset, is_taken, count;
} Edge;

static void expand_runs(Output *output)
{
    FOR_EACH_ENTRY(entry, &output->runs)
    {
        Block *block = (Block *)entry->first;
        Bits bits = entry->second;
        for (unsigned left = block->runs[bits].instructions; left;) {
            Block *next = run_step(block, &bits);
            count_range(output, block, block->count, entry->value);
            count_edge(output, block, next, next->offset != block->offset + block->size,
                       entry->value);
            left -= block->count;
            block = next;
        }
    }
    table_free(&output->runs);
}

PyObject *coverage_take(Output *output)
{
    Buffer ranges = {0}, edges = {0};

    expand_runs(output);
    FOR_EACH_ENTRY(entry, &output->ranges)
    {
        const Block *block = (Block *)entry->first;
        APPEND(&ranges, Range, (uintptr_t)block->graph, block->offset,
               block->offset + block_prefix(block, entry->second - 1),
               block_prefix(block, entry->second), entry->second == block->count, entry->value);
    }
    FOR_EACH_ENTRY(entry, &output->edges)
    {
        const Block *source = (Block *)entry->first, *target = (Block *)(entry->second & ~1ull);
        APPEND(&edges, Edge, (uintptr_t)source->graph,
               source->offset + block_prefix(source, source->count - 1), (uintptr_t)target->graph,
               target->offset, entry->second & 1, entry->value);
    }
    PyObject *taken =
        PyErr_Occurred() ? NULL : Py_BuildValue("NN", buffer_take(&ranges), buffer_take(&edges));
    table_free(&output->ranges);
    table_free(&output->edges);
    buffer_free(&ranges);
    buffer_free(&edges);
    return taken;
}
