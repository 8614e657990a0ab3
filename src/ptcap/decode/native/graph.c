#include "x86.h"

#include <structmember.h>

enum {
    LONGEST_RUN = 32, /* blocks; a loop of direct jumps has no end */
    PAGE =
        4096, /* no block crosses one, so blocks do not depend on how code is cut into mappings */
    LARGEST_CHUNK = 256 << 10,
    FIRST_BLOCK_ONLY = BLOCK_ENTRY | BLOCK_BINDER | BLOCK_OPENS,
};

Block no_block = {.ending = ENDS_MISSING};

/* Memory that lasts as long as the graph. What is met together lies together. */
static void *allocate(Graph *graph, size_t size)
{
    size = (size + 7) & ~7ul;
    if ((size_t)(graph->end - graph->spare) < size) {
        size_t capacity = size + Py_MIN((size_t)graph->bytes_held, LARGEST_CHUNK);
        char *chunk = malloc(capacity);
        if (!chunk)
            return PyErr_NoMemory();
        APPEND(&graph->chunks, char *, chunk);
        graph->spare = chunk;
        graph->end = chunk + capacity;
    }
    graph->bytes_held += size + 3 * sizeof(Entry);
    return (graph->spare += size) - size;
}

/* How many stretches start at or before `offset`. */
static size_t stretches_up_to(const Graph *graph, uint64_t offset)
{
    size_t low = 0, high = LENGTH(&graph->stretches, Stretch *);

    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ITEMS(&graph->stretches, Stretch *)[middle]->start <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static Stretch *describe(Graph *graph, uint64_t offset)
{
    PyObject *found = PyObject_CallMethod((PyObject *)graph, "describe", "K", offset);
    unsigned long long size, function;
    const char *scopes = NULL;
    Py_ssize_t bytes = 0;
    unsigned char flags;
    Stretch *stretch = NULL;

    if (found && PyArg_ParseTuple(found, "KKb|y#", &size, &function, &flags, &scopes, &bytes)) {
        size_t count = Py_MIN(bytes / sizeof(Scope), MOST_SCOPES);
        stretch = allocate(graph, sizeof(Stretch) + (count + !!scopes) * sizeof(Scope));
        if (stretch)
            *stretch = (Stretch){offset, offset + size, function, function, flags, scopes};
        if (stretch && scopes) {
            memcpy(stretch->scopes, scopes, count * sizeof(Scope));
            stretch->scopes[count] = (Scope){0};
            for (const Scope *scope = stretch->scopes; scope->function; scope++) {
                stretch->scope = scope->copy;
                stretch->flags |= scope->is_entry ? BLOCK_OPENS : 0;
            }
        }
    }
    Py_XDECREF(found);
    return stretch;
}

static const Stretch *stretch_at(Graph *graph, uint64_t offset)
{
    size_t index = stretches_up_to(graph, offset);
    Stretch *stretch = index ? ITEMS(&graph->stretches, Stretch *)[index - 1] : NULL;

    if ((stretch && offset < stretch->end) || !(stretch = describe(graph, offset)))
        return stretch;
    index =
        stretches_up_to(graph, offset); /* another thread may have added some while Python ran */
    size_t count = LENGTH(&graph->stretches, Stretch *);
    buffer_add(&graph->stretches, sizeof stretch);
    if (PyErr_Occurred())
        return NULL;
    Stretch **place = ITEMS(&graph->stretches, Stretch *) + index;
    memmove(place + 1, place, (count - index) * sizeof stretch);
    return *place = stretch;
}

static bool scan(Graph *graph, uint64_t offset, uint64_t limit, unsigned word_bits, Scan *scan)
{
    size_t size = graph->code ? PyBytes_GET_SIZE(graph->code) : 0;
    const char *lengths;
    Py_ssize_t count;
    long long distance;

    if (word_bits == 64 && offset < size &&
        scan_common((uint8_t *)PyBytes_AS_STRING(graph->code) + offset, size - offset, limit, scan))
        return true;
    PyObject *found =
        PyObject_CallMethod((PyObject *)graph, "disassemble", "KKI", offset, limit, word_bits);
    if (found && PyArg_ParseTuple(found, "y#IL", &lengths, &count, &scan->ending, &distance)) {
        if (count > LONGEST_BLOCK || scan->ending > ENDS_STRADDLING ||
            !count != (scan->ending >= ENDS_MISSING))
            PyErr_SetString(PyExc_ValueError, "not a block");
        else
            memcpy(scan->lengths, lengths, scan->count = count);
        scan->distance = distance;
    }
    Py_XDECREF(found);
    return !PyErr_Occurred();
}

static Block *disassemble(Graph *graph, uint64_t offset, unsigned word_bits)
{
    const Stretch *stretch = stretch_at(graph, offset);
    uint64_t rest_of_page = PAGE - (graph->origin + offset) % PAGE;
    Block *block;
    Scan found;

    if (!stretch ||
        !scan(graph, offset, Py_MIN(stretch->end - offset, rest_of_page), word_bits, &found) ||
        !(block = allocate(graph, sizeof(Block) + found.count)))
        return NULL;
    *block = (Block){
        .graph = graph,
        .function = stretch->function,
        .scope = stretch->scope,
        .scopes = stretch->has_scopes ? stretch->scopes : NULL,
        .offset = offset,
        .target = offset + found.distance,
        .count = found.count,
        .ending = found.ending,
        .flags = stretch->flags & (offset == stretch->start ? ~0 : ~FIRST_BLOCK_ONLY),
        .word_bits = word_bits,
    };
    memcpy(block->lengths, found.lengths, found.count);
    block->size = block_prefix(block, found.count);
    return block;
}

Block *graph_block(Graph *graph, uint64_t offset, unsigned word_bits)
{
    Block *block = (Block *)*table_at(&graph->blocks, word_bits, offset);
    if (block)
        return block;
    if (PyErr_Occurred() || !(block = disassemble(graph, offset, word_bits)))
        return &no_block;

    /* Another thread may have added it while Python ran. */
    uint64_t *slot = table_at(&graph->blocks, word_bits, offset);
    if (PyErr_Occurred())
        return &no_block;
    return (Block *)(*slot ? *slot : (*slot = (uintptr_t)block));
}

Block *block_link(Block *block, bool taken)
{
    uint64_t offset = taken ? block->target : block->offset + block->size;
    if (offset >= block->graph->size)
        return NULL;
    Block *next = graph_block(block->graph, offset, block->word_bits);
    if (next == &no_block || next->ending == ENDS_STRADDLING)
        return NULL;
    block->stays |= (next->scope == block->scope && !(next->flags & BLOCK_OPENS)) << taken;
    return block->next[taken] = next;
}

Block *run_step(Block *block, Bits *bits)
{
    Bits rest = *bits;
    bool taken = block->ending == ENDS_JUMP;

    if (block->ending == ENDS_CONDITIONAL)
        taken = is_taken(&rest);
    else if (block->ending != ENDS_JUMP && block->ending != ENDS_FALL)
        return NULL;
    Block *next = block_next(block, taken);
    if (!next || !(block->stays >> taken & 1))
        return NULL;
    *bits = rest;
    return next;
}

void block_add_run(Block *block, Bits bits)
{
    if (!block->runs) {
        Run *runs = allocate(block->graph, RUNS * sizeof(Run));
        if (!runs)
            return;
        block->runs = memset(runs, 0, RUNS * sizeof(Run));
    }
    if (block->runs[bits].end)
        return;
    Run run = {block, 0, bits}, whole = {0};
    for (int steps = 0; steps < LONGEST_RUN && run.rest != NO_BITS; steps++) {
        Block *last = run.end;
        if (!(run.end = run_step(last, &run.rest)))
            break;
        run.instructions += last->count;
        if (last->ending == ENDS_CONDITIONAL)
            whole = run;
    }
    /* Each step may call Python, and so let in another thread. Coverage counts a run by its start
     * and expands it later, so one that others can see must never change. */
    if (!block->runs[bits].end)
        block->runs[bits] = whole;
}

static int graph_init(Graph *graph, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *code;

    if (!PyArg_ParseTuple(arguments, "KKS", &graph->origin, &graph->size, &code))
        return -1;
    Py_XSETREF(graph->code, Py_NewRef(code));
    return 0;
}

static void graph_dealloc(Graph *graph)
{
    for (size_t index = 0; index < LENGTH(&graph->chunks, char *); index++)
        free(ITEMS(&graph->chunks, char *)[index]);
    buffer_free(&graph->chunks);
    buffer_free(&graph->stretches);
    Py_XDECREF(graph->code);
    table_free(&graph->blocks);
    Py_TYPE(graph)->tp_free(graph);
}

PyTypeObject GraphType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Graph",
    .tp_basicsize = sizeof(Graph),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)graph_init,
    .tp_dealloc = (destructor)graph_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"size", T_ULONGLONG, offsetof(Graph, size), READONLY, NULL},
            {"salt", T_UINT, offsetof(Graph, salt), 0, NULL},
            {"is_uncovered", T_BOOL, offsetof(Graph, is_uncovered), 0, NULL},
            {"bytes_held", T_PYSSIZET, offsetof(Graph, bytes_held), READONLY, NULL},
            {0},
        },
};
