/* Walks two threads' branches side by side, and notes where they part. _native.pyi has more.
 *
 * Only the branches that have a number are compared, and only their calls add to the depth.
 */
#include "../../decode/native/containers.h"
#include "../../decode/native/record.h"

#define DEEPEST (1 << 20)
#define LONGEST_SEARCH 4096 /* for the call that a return belongs to */

enum { PLAIN, CALLS, RETURNS };

typedef union {
    uint64_t word;
    struct {
        uint32_t branch; /* the number of its last instruction, or 0 */
        uint16_t size;
        uint8_t ending, is_known;
    };
} BlockFacts;

typedef struct {
    uint64_t return_address;
    int64_t depth;
} Caller;

/* A branch that ran. Number 0 is the end. */
typedef struct {
    uint32_t branch, ending;
    int64_t depth;
    uint64_t instructions; /* the thread's, up to and with it */
} Step;

typedef struct {
    PyObject *slices, *slice;
    const Record *next, *end;
    uint64_t before, ran; /* the thread's instructions before this slice, and after it */
    Buffer callers;
    int64_t depth;
    bool has_returned, has_gap;
    Step step;
    uint64_t graph, offset; /* of the block that the step before led to */
} Walker;

typedef struct {
    PyObject *describe, *meeting_of;
    Table blocks, meetings, found;
    PyObject *partings;
} Comparison;

static bool take_slice(Walker *walker)
{
    PyObject *log;
    unsigned long long count;

    Py_CLEAR(walker->slice);
    walker->next = walker->end = NULL;
    if (walker->has_gap || PyErr_Occurred() || !(walker->slice = PyIter_Next(walker->slices)) ||
        !PyArg_ParseTuple(walker->slice, "SK", &log, &count))
        return false;
    walker->next = (const Record *)PyBytes_AS_STRING(log);
    walker->end = walker->next + PyBytes_GET_SIZE(log) / sizeof(Record);
    walker->before = walker->ran;
    walker->ran += count;
    return true;
}

static uint64_t describe(Comparison *comparison, const Record *block)
{
    BlockFacts facts = {.is_known = true};
    PyObject *answer = PyErr_Occurred()
                           ? NULL
                           : PyObject_CallFunction(comparison->describe, "KKI", block->graph,
                                                   block->graph_offset, block->shape);

    if (answer)
        PyArg_ParseTuple(answer, "IHb", &facts.branch, &facts.size, &facts.ending);
    Py_XDECREF(answer);
    return facts.word;
}

static inline void return_to(Walker *walker, uint64_t address)
{
    const Caller *callers = ITEMS(&walker->callers, Caller);
    size_t count = LENGTH(&walker->callers, Caller);

    walker->has_returned = false;
    for (size_t index = count; index-- && count - index < LONGEST_SEARCH;) {
        if (callers[index].return_address == address) {
            walker->depth = callers[index].depth;
            walker->callers.size = index * sizeof(Caller);
            return;
        }
    }
}

static ALWAYS_INLINE void step(Comparison *comparison, Walker *walker)
{
    for (bool is_first = true;;) {
        if (walker->next == walker->end) {
            if (take_slice(walker))
                continue;
            walker->step = (Step){0};
            walker->graph = is_first ? 0 : walker->graph;
            return;
        }
        const Record *block = walker->next++;
        if (block->kind != RECORD_BLOCK) {
            walker->has_gap = true;
            walker->next = walker->end;
            continue;
        }
        if (is_first)
            walker->graph = block->graph, walker->offset = block->graph_offset, is_first = false;
        if (walker->has_returned)
            return_to(walker, block->address);
        uint64_t *known =
            table_at(&comparison->blocks, block->graph, block->graph_offset << 24 ^ block->shape);
        BlockFacts facts = {*known ? *known : (*known = describe(comparison, block))};
        int64_t depth = walker->depth;

        if (facts.ending == CALLS && LENGTH(&walker->callers, Caller) < DEEPEST) {
            APPEND(&walker->callers, Caller, block->address + facts.size, depth);
            walker->depth += facts.branch != 0;
        }
        walker->has_returned = facts.ending == RETURNS;
        if (facts.branch) {
            walker->step = (Step){facts.branch, facts.ending, depth,
                                  walker->before + block->instructions + (block->shape & 0xffff)};
            return;
        }
    }
}

/* Go on until the depth is less than `depth`, or is that at the branch `meeting`. */
static void skip(Comparison *comparison, Walker *walker, int64_t depth, uint32_t meeting)
{
    const Step *at = &walker->step;

    while (at->branch && at->depth >= depth && (at->depth > depth || at->branch != meeting))
        step(comparison, walker);
}

static uint32_t meeting_of(Comparison *comparison, uint32_t branch)
{
    uint64_t *known = table_at(&comparison->meetings, branch + 1ull, 0);

    if (!*known && !PyErr_Occurred()) {
        PyObject *answer = PyObject_CallFunction(comparison->meeting_of, "I", branch);
        *known = answer ? PyLong_AsUnsignedLong(answer) + 1 : 1;
        Py_XDECREF(answer);
    }
    return *known - 1;
}

/* From just after the last common step, go to the next one. Returns false if there is none. */
static bool rejoin(Comparison *comparison, Walker walkers[2], const Step last[2])
{
    const Step *old = &walkers[0].step, *new = &walkers[1].step;
    int64_t level = last->ending == CALLS; /* relative to the last step */
    bool can_meet = last->ending == PLAIN && old->branch && new->branch;
    uint32_t meeting = can_meet ? meeting_of(comparison, last->branch) : 0;

    for (; old->branch && new->branch; meeting = 0) {
        for (int side = 0; side < 2; side++)
            skip(comparison, &walkers[side], last[side].depth + level, meeting);
        int64_t old_level = old->depth - last[0].depth, new_level = new->depth - last[1].depth;
        if (old_level == new_level && old->branch == new->branch)
            return old->branch;
        level = Py_MIN(old_level, new_level) + (old_level != new_level);
    }
    return false;
}

static void part(Comparison *comparison, Walker walkers[2], const Step last[2])
{
    uint64_t led_to[] = {walkers[0].graph, walkers[0].offset, walkers[1].graph, walkers[1].offset};
    bool rejoins = rejoin(comparison, walkers, last);

    if ((*table_at(&comparison->found, last->branch + 1ull, rejoins))++ || PyErr_Occurred())
        return;
    PyObject *parting =
        Py_BuildValue("Ii(KKK)(KKK)", last->branch, rejoins, last[0].instructions, led_to[0],
                      led_to[1], last[1].instructions, led_to[2], led_to[3]);
    if (parting)
        PyList_Append(comparison->partings, parting);
    Py_XDECREF(parting);
}

static void compare(Comparison *comparison, Walker walkers[2])
{
    const Step *old = &walkers[0].step, *new = &walkers[1].step;
    Step last[2] = {0};

    do {
        step(comparison, &walkers[0]);
        step(comparison, &walkers[1]);
        if (old->branch != new->branch && !walkers[0].has_gap && !walkers[1].has_gap)
            part(comparison, walkers, last);
        last[0] = *old, last[1] = *new;
    } while (old->branch && new->branch);
}

PyObject *compare_paths(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Comparison comparison = {0};
    Walker walkers[2] = {0};

    if (!PyArg_ParseTuple(arguments, "O!O!OO", &PyGen_Type, &walkers[0].slices, &PyGen_Type,
                          &walkers[1].slices, &comparison.describe, &comparison.meeting_of) ||
        !(comparison.partings = PyList_New(0)))
        return NULL;
    compare(&comparison, walkers);
    Buffer counts = {0};
    FOR_EACH_ENTRY(entry, &comparison.found)
    APPEND(&counts, Entry, entry->first - 1, entry->second, entry->value);
    PyObject *result = PyErr_Occurred()
                           ? NULL
                           : Py_BuildValue("ONi", comparison.partings, buffer_take(&counts),
                                           walkers[0].has_gap || walkers[1].has_gap);
    for (int side = 0; side < 2; side++) {
        Py_XDECREF(walkers[side].slice);
        buffer_free(&walkers[side].callers);
    }
    Py_DECREF(comparison.partings);
    buffer_free(&counts);
    table_free(&comparison.blocks);
    table_free(&comparison.meetings);
    table_free(&comparison.found);
    return result;
}
