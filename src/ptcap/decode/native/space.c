#include "space.h"

/* Past this the windows are dropped and asked for again, which bounds the cost of inserting. */
#define MOST_WINDOWS 4096

typedef struct {
    uint64_t first, last;
    Graph *graph;
} Window;

static bool locate(Space *space, uint64_t address, bool straddling, Window *window)
{
    if (PyErr_Occurred())
        return false;
    PyObject *found = PyObject_CallMethod(space->host, "locate", "Ki", address, straddling);
    if (found && PyArg_ParseTuple(found, "O!K", &GraphType, &window->graph, &window->first)) {
        PyObject *id = PyLong_FromVoidPtr(window->graph);
        if (id)
            PyDict_SetItem(space->graphs, id, (PyObject *)window->graph);
        window->last = window->first + window->graph->size - 1;
        Py_XDECREF(id);
    }
    Py_XDECREF(found);
    return !PyErr_Occurred();
}

/* The index of the first window that does not end before `address`. */
static size_t bisect(const Space *space, uint64_t address)
{
    size_t low = 0, high = LENGTH(&space->windows, Window);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ITEMS(&space->windows, Window)[middle].last < address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void drop_windows(Space *space, uint64_t first, uint64_t last)
{
    Window *windows = ITEMS(&space->windows, Window);
    size_t count = LENGTH(&space->windows, Window), start = bisect(space, first), stop = start;

    while (stop < count && windows[stop].first <= last)
        stop++;
    if (stop > start)
        memmove(windows + start, windows + stop, (count - stop) * sizeof(Window));
    space->windows.size -= (stop - start) * sizeof(Window);
}

static bool find_window(Space *space, uint64_t address, Window *window)
{
    size_t count = LENGTH(&space->windows, Window), index = bisect(space, address);

    if (index < count && ITEMS(&space->windows, Window)[index].first <= address) {
        *window = ITEMS(&space->windows, Window)[index];
        return true;
    }
    if (!locate(space, address, false, window))
        return false;
    if (count == MOST_WINDOWS)
        count = index = space->windows.size = 0;
    buffer_add(&space->windows, sizeof(Window));
    if (PyErr_Occurred())
        return false;
    Window *place = ITEMS(&space->windows, Window) + index;
    memmove(place + 1, place, (count - index) * sizeof(Window));
    *place = *window;
    return true;
}

Place space_search(Space *space, uint64_t address, unsigned word_bits)
{
    Window window;

    if (!find_window(space, address, &window))
        return (Place){&no_block, address};
    Block *block = graph_block(window.graph, address - window.first, word_bits);
    if (block->ending != ENDS_STRADDLING)
        return (Place){block, window.first};
    /* The instruction goes on in the next mapping, so it gets a graph of its own. */
    if (!locate(space, address, true, &window))
        return (Place){&no_block, address};
    return (Place){graph_block(window.graph, 0, word_bits), address};
}

void space_forget(Space *space, uint64_t first, uint64_t last)
{
    drop_windows(space, first, last);
    space->era += 128;
}

bool space_is_filtered_out(Space *space, uint64_t address)
{
    if (PyErr_Occurred())
        return false;
    PyObject *answer = PyObject_CallMethod(space->host, "is_filtered_out", "K", address);
    bool filtered = answer == Py_True;
    Py_XDECREF(answer);
    return filtered;
}
