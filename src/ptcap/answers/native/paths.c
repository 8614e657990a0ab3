/* Walks two threads' branches side by side, and notes where they part. _native.pyi has more.
 *
 * Only the branches that have a number are compared, and only their calls add to the depth.
 */
#include "../../decode/native/steps.h"

#define DEEPEST (1 << 20)
#define LONGEST_SEARCH 4096 /* for the call that a return belongs to */

enum { PLAIN, CALLS, RETURNS };

typedef struct {
    uint64_t return_address; /* as an offset in its image */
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
    const BlockStep *next, *end;
    uint64_t instructions; /* the thread's, before `next` */
    Buffer callers;
    int64_t depth;
    bool has_returned, has_gap;
    Step step;
    const Block *led_to; /* by the step before, or NULL */
} Walker;

typedef struct {
    PyObject *number_of, *meeting_of;
    Table blocks, meetings, found;
    PyObject *partings;
} Comparison;

static bool take_slice(Walker *walker)
{
    Py_CLEAR(walker->slice);
    walker->next = walker->end = NULL;
    if (walker->has_gap || PyErr_Occurred() || !(walker->slice = PyIter_Next(walker->slices)) ||
        !(walker->next = (const BlockStep *)PyBytes_AsString(walker->slice)))
        return false;
    walker->end = walker->next + PyBytes_GET_SIZE(walker->slice) / sizeof(BlockStep);
    return true;
}

/* The number of the branch that ends a block, or 0. */
static inline uint32_t number_of(Comparison *comparison, const Block *block)
{
    uint64_t *known = table_at(&comparison->blocks, (uintptr_t)block, 0);

    if (!*known && !PyErr_Occurred()) {
        PyObject *answer =
            PyObject_CallFunction(comparison->number_of, "KK", (uintptr_t)block->graph,
                                  block->offset + block_prefix(block, block->count - 1));
        *known = answer ? PyLong_AsUnsignedLong(answer) + 1 : 1;
        Py_XDECREF(answer);
    }
    return *known ? *known - 1 : 0;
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
    for (walker->led_to = NULL;;) {
        if (walker->next == walker->end) {
            if (take_slice(walker))
                continue;
            walker->step = (Step){0};
            return;
        }
        BlockStep ran = *walker->next++;
        if (ran == STEP_GAP) {
            walker->has_gap = true;
            walker->next = walker->end;
            continue;
        }
        const Block *block = block_of(ran);
        uint64_t address = block->graph->origin + block->offset;

        walker->led_to = walker->led_to ? walker->led_to : block;
        walker->instructions += ran & STEP_COUNT;
        if (walker->has_returned)
            return_to(walker, address);
        if ((ran & STEP_COUNT) < block->count || block->ending < ENDS_JUMP ||
            block->ending > ENDS_INDIRECT_CALL)
            continue;
        uint32_t branch = number_of(comparison, block);
        int64_t depth = walker->depth;
        bool calls = block->ending == ENDS_CALL || block->ending == ENDS_INDIRECT_CALL;

        if (calls && LENGTH(&walker->callers, Caller) < DEEPEST) {
            APPEND(&walker->callers, Caller, address + block->size, depth);
            walker->depth += branch != 0;
        }
        walker->has_returned = block->ending == ENDS_RETURN;
        if (branch) {
            walker->step = (Step){branch,
                                  calls                  ? CALLS
                                  : walker->has_returned ? RETURNS
                                                         : PLAIN,
                                  depth, walker->instructions};
            return;
        }
    }
}

/* After a common step, pass all but the last of the steps that both go on to in its function. */
static inline void pass_common(Walker *old, Walker *new)
{
    Py_ssize_t count = 0, most = Py_MIN(old->end - old->next, new->end - new->next);
    uint64_t instructions = 0;

    for (; count < most && old->next[count] & STEP_GOES_ON && old->next[count] == new->next[count];
         count++)
        instructions += count ? old->next[count - 1] & STEP_COUNT : 0;
    if (count > 1) {
        old->next += count - 1, old->instructions += instructions;
        new->next += count - 1, new->instructions += instructions;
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

static PyObject *side_of(const Step *last, const Block *led_to)
{
    return Py_BuildValue("KKK", last->instructions, led_to ? (uintptr_t)led_to->graph : 0,
                         led_to ? led_to->offset : 0);
}

static void part(Comparison *comparison, Walker walkers[2], const Step last[2])
{
    const Block *led_to[] = {walkers[0].led_to, walkers[1].led_to};
    bool rejoins = rejoin(comparison, walkers, last);

    if ((*table_at(&comparison->found, last->branch + 1ull, rejoins))++ || PyErr_Occurred())
        return;
    PyObject *parting = Py_BuildValue("IiNN", last->branch, rejoins, side_of(&last[0], led_to[0]),
                                      side_of(&last[1], led_to[1]));
    if (parting)
        PyList_Append(comparison->partings, parting);
    Py_XDECREF(parting);
}

static void compare(Comparison *comparison, Walker walkers[2])
{
    const Step *old = &walkers[0].step, *new = &walkers[1].step;
    Step last[2] = {0};

    do {
        pass_common(&walkers[0], &walkers[1]);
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
                          &walkers[1].slices, &comparison.number_of, &comparison.meeting_of) ||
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
