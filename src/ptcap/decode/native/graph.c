#include "graph.h"

#include <structmember.h>

enum {
    HOT = 200,        /* times a block is stepped over before it gets a table of runs */
    LONGEST_RUN = 32, /* blocks; a loop of direct jumps has no end */
    LONGEST_BLOCK = 4096,
    RUNS = 2 << MOST_BITS,
};

Block no_block = {.ending = ENDS_MISSING};

static size_t size_with_scopes(size_t count, const char *scopes, size_t size)
{
    return sizeof(Block) + (count + 7) / 8 * 8 + (scopes ? size + sizeof(Scope) : 0);
}

static void add_scopes(Block *block, const char *scopes, size_t size)
{
    size_t count = Py_MIN(size / sizeof(Scope), MOST_SCOPES);

    block->scopes = (Scope *)((char *)block + size_with_scopes(block->count, NULL, 0));
    memcpy(block->scopes, scopes, count * sizeof(Scope));
    block->scopes[count] = (Scope){0};
    for (size_t level = 0; level < count; level++) {
        block->scope = block->scopes[level].copy;
        block->flags |= block->scopes[level].is_entry ? BLOCK_OPENS : 0;
    }
}

static Block *disassemble(Graph *graph, uint64_t offset, unsigned word_bits)
{
    const char *lengths, *scopes = NULL;
    Py_ssize_t count, scopes_size = 0;
    unsigned char ending, flags;
    unsigned long long target, function;
    Block *block = NULL;

    PyObject *found =
        PyObject_CallMethod((PyObject *)graph, "disassemble", "KI", offset, word_bits);
    if (!found || !PyArg_ParseTuple(found, "y#bKKb|y#", &lengths, &count, &ending, &target,
                                    &function, &flags, &scopes, &scopes_size))
        goto done;
    if (count > LONGEST_BLOCK || ending > ENDS_STRADDLING || !count != (ending >= ENDS_MISSING)) {
        PyErr_SetString(PyExc_ValueError, "not a block");
    } else if ((block = malloc(size_with_scopes(count, scopes, scopes_size)))) {
        *block = (Block){.graph = graph,
                         .function = function,
                         .scope = function,
                         .offset = offset,
                         .target = target,
                         .count = count,
                         .ending = ending,
                         .flags = flags,
                         .word_bits = word_bits};
        memcpy(block->lengths, lengths, count);
        block->size = block_prefix(block, count);
        if (scopes)
            add_scopes(block, scopes, scopes_size);
    } else {
        PyErr_NoMemory();
    }
done:
    Py_XDECREF(found);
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
    if (*slot || PyErr_Occurred()) {
        free(block);
        return *slot ? (Block *)*slot : &no_block;
    }
    *slot = (uintptr_t)block;
    graph->bytes_held += sizeof(Block) + block->count + 3 * sizeof(Entry);
    return block;
}

Block *block_link(Block *block, bool taken)
{
    uint64_t offset = taken ? block->target : block->offset + block->size;
    if (offset >= block->graph->size)
        return NULL;
    Block *next = graph_block(block->graph, offset, block->word_bits);
    if (next == &no_block || next->ending == ENDS_STRADDLING)
        return NULL;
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
    if (!next || next->scope != block->scope || next->flags & BLOCK_OPENS)
        return NULL;
    *bits = rest;
    return next;
}

/* Note that `block` was reached with `bits`, and once that is common, work out their run. */
void block_warm(Block *block, Bits bits)
{
    if (block->heat < HOT) {
        block->heat++;
        return;
    }
    if (!block->runs) {
        if (!(block->runs = calloc(RUNS, sizeof(Run))))
            return;
        block->graph->bytes_held += RUNS * sizeof(Run);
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
    return PyArg_ParseTuple(arguments, "K", &graph->size) ? 0 : -1;
}

static void graph_dealloc(Graph *graph)
{
    FOR_EACH_ENTRY(entry, &graph->blocks)
    {
        Block *block = (Block *)entry->value;
        if (block)
            free(block->runs);
        free(block);
    }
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
            {"bytes_held", T_PYSSIZET, offsetof(Graph, bytes_held), READONLY, NULL},
            {0},
        },
};
