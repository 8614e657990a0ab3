/* Walks libdw's tree of entries for functions, and for the calls that were inlined into them. */
#include "native.h"

#include <dlfcn.h>
#include <stddef.h>

#define MAX_DEPTH 1024 /* of blocks and inlined calls; deeper ones count as what holds them */

enum { DW_AT_abstract_origin = 0x31, DW_AT_call_file = 0x58, DW_AT_call_line };
enum {
    DW_TAG_lexical_block = 0x0b,
    DW_TAG_inlined_subroutine = 0x1d,
    DW_TAG_catch_block = 0x25,
    DW_TAG_try_block = 0x32,
};

/* Dwarf_Die and Dwarf_Attribute. Only libdw looks inside. */
typedef struct {
    uint64_t words[4];
} Die, Attribute;

static struct {
    int (*tag)(Die *);
    int (*child)(Die *, Die *);
    int (*siblingof)(Die *, Die *);
    int (*entrypc)(Die *, uint64_t *);
    uint64_t (*dieoffset)(Die *);
    Attribute *(*attr)(Die *, unsigned, Attribute *);
    int (*formudata)(Attribute *, uint64_t *);
    Die *(*formref_die)(Attribute *, Die *);
    ptrdiff_t (*ranges)(Die *, ptrdiff_t, uint64_t *, uint64_t *, uint64_t *);
    ptrdiff_t (*getfuncs)(Die *, int (*)(Die *, void *), void *, ptrdiff_t);
} dwarf;

PyObject *link_libdw(PyObject *Py_UNUSED(module), PyObject *handle)
{
    void *library = PyLong_AsVoidPtr(handle);
#define LINK(name) (dwarf.name = dlsym(library, "dwarf_" #name))
    if (library && LINK(tag) && LINK(child) && LINK(siblingof) && LINK(entrypc) &&
        LINK(dieoffset) && LINK(attr) && LINK(formudata) && LINK(formref_die) && LINK(ranges) &&
        LINK(getfuncs))
        Py_RETURN_NONE;
    return PyErr_Format(PyExc_OSError, "that library is not libdw");
}

static bool read_die(PyObject *object, Die *die)
{
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE))
        return false;
    if (view.len == sizeof *die && dwarf.getfuncs)
        memcpy(die, view.buf, sizeof *die);
    else
        PyErr_SetString(PyExc_ValueError, "not an entry of libdw's");
    PyBuffer_Release(&view);
    return !PyErr_Occurred();
}

#define FOR_EACH_RANGE(die, start, end)                                           \
    for (uint64_t base, start, end, place = 0;                                    \
         (ptrdiff_t)(place = dwarf.ranges(die, place, &base, &start, &end)) > 0;) \
        if (start < end)

/* Not 0 stops libdw's walk. */
static int add_function(Die *function, void *list)
{
    FOR_EACH_RANGE (function, start, end) {
        PyObject *row = Py_BuildValue("KKy#", start, end, function, sizeof *function);
        bool added = row && !PyList_Append(list, row);
        Py_XDECREF(row);
        if (!added)
            return 1;
    }
    return 0;
}

PyObject *function_ranges(PyObject *Py_UNUSED(module), PyObject *unit)
{
    Die die;
    PyObject *list = read_die(unit, &die) ? PyList_New(0) : NULL;
    if (list)
        dwarf.getfuncs(&die, add_function, list, 0);
    if (PyErr_Occurred())
        Py_CLEAR(list);
    return list;
}

/* Copies are numbered from 1, and 0 is the function itself. */
typedef struct {
    uint64_t caller, offset, call_file, call_line, entry;
    Die origin;
} Copy;

typedef struct {
    uint64_t start, end, copy;
} Range;

static uint64_t number(Die *die, unsigned name)
{
    Attribute attribute;
    uint64_t value;
    return dwarf.formudata(dwarf.attr(die, name, &attribute), &value) ? 0 : value;
}

static bool add_copy(Die *die, uint64_t caller, Array *copies, Array *ranges)
{
    Attribute attribute;
    Copy copy = {.caller = caller,
                 .offset = dwarf.dieoffset(die),
                 .call_file = number(die, DW_AT_call_file),
                 .call_line = number(die, DW_AT_call_line),
                 .entry = UINT64_MAX};
    if (!dwarf.formref_die(dwarf.attr(die, DW_AT_abstract_origin, &attribute), &copy.origin))
        copy.origin = *die;

    /* gcc may name an entry that has none of the copy's code. Then it is the next that has. */
    uint64_t named, first = 0;
    bool is_named = !dwarf.entrypc(die, &named);
    FOR_EACH_RANGE (die, start, end) {
        first = first ? first : start;
        if (is_named && end > named)
            copy.entry = Py_MIN(copy.entry, Py_MAX(start, named));
        if (!append(ranges, &(Range){start, end, copies->count + 1}, sizeof(Range)))
            return false;
    }
    if (copy.entry == UINT64_MAX)
        copy.entry = first;
    return append(copies, &copy, sizeof copy);
}

/* Each copy comes before those within it. */
static bool collect(Die *scope, uint64_t caller, int depth, Array *copies, Array *ranges)
{
    Die die;
    for (int ended = depth == MAX_DEPTH || dwarf.child(scope, &die); !ended;
         ended = dwarf.siblingof(&die, &die)) {
        int tag = dwarf.tag(&die);
        if (tag == DW_TAG_inlined_subroutine) {
            if (!add_copy(&die, caller, copies, ranges) ||
                !collect(&die, copies->count, depth + 1, copies, ranges))
                return false;
        } else if (tag == DW_TAG_lexical_block || tag == DW_TAG_try_block ||
                   tag == DW_TAG_catch_block) {
            if (!collect(&die, caller, depth + 1, copies, ranges))
                return false;
        }
    }
    return true;
}

static int by_value(const void *first, const void *second)
{
    uint64_t a = *(uint64_t *)first, b = *(uint64_t *)second;
    return (a > b) - (a < b);
}

/* Cuts the addresses at the edges of all ranges, and gives each part its innermost copy. */
static size_t paint(const Range *ranges, size_t count, uint64_t *ends, uint64_t *owners)
{
    size_t parts = 0;
    for (size_t index = 0; index < count; index++) {
        ends[2 * index] = ranges[index].start;
        ends[2 * index + 1] = ranges[index].end;
    }
    ends[2 * count] = UINT64_MAX;
    qsort(ends, 2 * count + 1, sizeof *ends, by_value);
    for (size_t index = 0; index <= 2 * count; index++)
        if (!parts || ends[parts - 1] != ends[index])
            ends[parts++] = ends[index];
    for (const Range *range = ranges; range < ranges + count; range++) {
        uint64_t *edge = bsearch(&range->start, ends, parts, sizeof *ends, by_value);
        while (*edge++ < range->end)
            owners[edge - ends] = range->copy;
    }
    return parts;
}

PyObject *inlined_copies(PyObject *Py_UNUSED(module), PyObject *function)
{
    Die die;
    Array copies = {0}, ranges = {0};
    PyObject *result = NULL;

    if (read_die(function, &die) && collect(&die, 0, 0, &copies, &ranges)) {
        size_t room = 2 * ranges.count + 1;
        uint64_t *ends = PyMem_Calloc(2 * room, sizeof *ends);
        if (ends) {
            size_t size = paint(ranges.items, ranges.count, ends, ends + room) * sizeof *ends;
            result = Py_BuildValue("y#y#y#", ends, size, ends + room, size,
                                   copies.items ? copies.items : "", copies.count * sizeof(Copy));
        } else {
            PyErr_NoMemory();
        }
        PyMem_Free(ends);
    }
    PyMem_Free(copies.items);
    PyMem_Free(ranges.items);
    return result;
}
