/* Counts as Python sees them: added up, listed by graph and offset, or hashed into a bitmap. */
#include "counts.h"
#include "edge_hash.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *graphs;
    Counts counts;
} CountsObject;

typedef struct {
    uint64_t graph, offset, last_offset, size, is_whole, count;
} Range;

typedef struct {
    uint64_t graph, offset, target_graph, target_offset, is_taken, count;
} Edge;

typedef void Visit(void *into, const Block *source, const Block *target, bool taken,
                   uint64_t times);

extern PyTypeObject CountsType;

#define FOR_EACH_ROW(row, counts)                                    \
    for (Row *row = ITEMS(&(counts)->rows, Row),                     \
             *end = row ? row + LENGTH(&(counts)->rows, Row) : NULL; \
         row != end; row++)

void counts_free(Counts *counts)
{
    for (size_t index = 0; counts->has_runs && index < LENGTH(&counts->rows, Row); index++)
        free(ITEMS(&counts->rows, Row)[index].runs);
    buffer_free(&counts->rows);
    table_free(&counts->parts);
    table_free(&counts->edges);
}

static void count_run(Counts *counts, Block *block, Bits bits, uint64_t times)
{
    for (unsigned left = block->runs[bits].instructions; left;) {
        Block *next = run_step(block, &bits);
        row_of(counts, block)->exits[next != block->next[0]] += times;
        left -= block->count;
        block = next;
    }
}

static void expand_runs(Counts *counts)
{
    for (size_t index = 0; counts->has_runs && index < LENGTH(&counts->rows, Row); index++) {
        Row row = ITEMS(&counts->rows, Row)[index]; /* a copy, since rows may be added */
        ITEMS(&counts->rows, Row)[index].runs = NULL;
        for (Bits bits = 0; row.runs && bits < RUNS; bits++)
            if (row.runs[bits])
                count_run(counts, row.block, bits, row.runs[bits]);
        free(row.runs);
    }
    counts->has_runs = false;
}

PyObject *counts_take(Counts *counts, PyObject *graphs)
{
    expand_runs(counts);
    CountsObject *taken = (CountsObject *)CountsType.tp_alloc(&CountsType, 0);

    if (taken && (taken->graphs = PyDict_Copy(graphs))) {
        taken->counts = *counts;
        *counts = (Counts){0};
    } else {
        Py_CLEAR(taken);
    }
    return (PyObject *)taken;
}

static ALWAYS_INLINE void visit_edges(const Counts *counts, Visit visit, void *into)
{
    FOR_EACH_ROW(row, counts)
    {
        const Block *block = row->block;
        if (!has_edges(block))
            continue;
        if (row->exits[0])
            visit(into, block, block->next[0], false, row->exits[0]);
        if (row->exits[1])
            visit(into, block, block->next[1], block->target != block->offset + block->size,
                  row->exits[1]);
    }
    FOR_EACH_ENTRY(entry, &counts->edges)
    {
        visit(into, (Block *)entry->first, (Block *)(entry->second & ~1ull), entry->second & 1,
              entry->value);
    }
}

static inline uint64_t last_offset(const Block *block)
{
    return block->offset + block->size - block->lengths[block->count - 1];
}

static void list_edge(void *edges, const Block *source, const Block *target, bool taken,
                      uint64_t times)
{
    APPEND((Buffer *)edges, Edge, (uintptr_t)source->graph, last_offset(source),
           (uintptr_t)target->graph, target->offset, taken, times);
}

static PyObject *list(CountsObject *self, PyObject *Py_UNUSED(arguments))
{
    Buffer ranges = {0}, edges = {0};

    FOR_EACH_ROW(row, &self->counts)
    {
        const Block *block = row->block;
        uint64_t passes = row->exits[0] + row->exits[1] + row->others;
        if (passes)
            APPEND(&ranges, Range, (uintptr_t)block->graph, block->offset, last_offset(block),
                   block->size, true, passes);
    }
    FOR_EACH_ENTRY(entry, &self->counts.parts)
    {
        const Block *block = (Block *)entry->first;
        APPEND(&ranges, Range, (uintptr_t)block->graph, block->offset,
               block->offset + block_prefix(block, entry->second - 1),
               block_prefix(block, entry->second), false, entry->value);
    }
    visit_edges(&self->counts, list_edge, &edges);
    PyObject *listed =
        PyErr_Occurred() ? NULL : Py_BuildValue("NN", buffer_take(&ranges), buffer_take(&edges));
    buffer_free(&ranges);
    buffer_free(&edges);
    return listed;
}

static inline void hash_edge(void *into, const Block *source, const Block *target,
                             bool Py_UNUSED(taken), uint64_t times)
{
    const Graph *from = source->graph, *to = target->graph;
    const Py_buffer *bitmap = into;

    if (from->is_uncovered || to->is_uncovered)
        return;
    uint64_t branch = edge_source(edge_place(from->salt, from->origin + last_offset(source)));
    uint64_t place = edge_place(to->salt, to->origin + target->offset);
    edge_add((uint8_t *)bitmap->buf + edge_index(branch, place, bitmap->len), times);
}

static PyObject *add_to(CountsObject *self, PyObject *counters)
{
    Py_buffer bitmap;

    if (PyObject_GetBuffer(counters, &bitmap, PyBUF_WRITABLE))
        return NULL;
    if (bitmap.len)
        visit_edges(&self->counts, hash_edge, &bitmap);
    PyBuffer_Release(&bitmap);
    Py_RETURN_NONE;
}

static void add_table(Table *total, const Table *table)
{
    FOR_EACH_ENTRY(entry, table)
    {
        *table_at(total, entry->first, entry->second) += entry->value;
    }
}

static PyObject *update(CountsObject *self, PyObject *given)
{
    CountsObject *other = (CountsObject *)given;
    Counts *total = &self->counts;

    if (!PyObject_TypeCheck(given, &CountsType) || other == self)
        return PyErr_Format(PyExc_TypeError, "other counts are needed");
    if (PyDict_Update(self->graphs, other->graphs))
        return NULL;
    FOR_EACH_ROW(row, total)
    {
        row->block->row = (char *)row - total->rows.data;
    }
    FOR_EACH_ROW(row, &other->counts)
    {
        Row *sum = row_of(total, row->block);
        sum->others += row->others;
        sum->exits[0] += row->exits[0];
        sum->exits[1] += row->exits[1];
    }
    add_table(&total->parts, &other->counts.parts);
    add_table(&total->edges, &other->counts.edges);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static Py_ssize_t length(CountsObject *self)
{
    return LENGTH(&self->counts.rows, Row) + self->counts.parts.used + self->counts.edges.used;
}

static void dealloc(CountsObject *self)
{
    counts_free(&self->counts);
    Py_XDECREF(self->graphs);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CountsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Counts",
    .tp_basicsize = sizeof(CountsObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)dealloc,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)length},
    .tp_methods =
        (PyMethodDef[]){
            {"update", (PyCFunction)update, METH_O, NULL},
            {"rows", (PyCFunction)list, METH_NOARGS, NULL},
            {"add_to", (PyCFunction)add_to, METH_O, NULL},
            {0},
        },
    .tp_members =
        (PyMemberDef[]){
            {"graphs", T_OBJECT, offsetof(CountsObject, graphs), READONLY, NULL},
            {0},
        },
};
