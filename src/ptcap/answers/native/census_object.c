/* The Python face of the census. */
#include "census.h"

#define LOT 8 /* events */

static PyObject *census_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"keep", "is_flat", "only", "least_drawn_wait", NULL};
    Census *self = (Census *)type->tp_alloc(type, 0);

    if (self && PyArg_ParseTupleAndKeywords(arguments, keywords, "npLL", names, &self->keep,
                                            &self->is_flat, &self->only, &self->least_drawn_wait)) {
        APPEND(&self->levels, Level, SPAN_UNWANTED, .share = -1);
        APPEND(&self->paths, Path, 0, SPAN_UNWANTED, .share = -1);
    }
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void census_dealloc(Census *self)
{
    census_free(self);
    Py_TYPE(self)->tp_free(self);
}

/* With room for all that a lot of events can add, running out of memory leaves no index dangling.
 */
static inline bool has_room(Buffer *buffer, size_t size)
{
    size_t used = buffer->size;

    while (buffer->capacity - used < size) {
        buffer->size = buffer->capacity;
        buffer_grow(buffer, LARGEST_ITEM);
        buffer->size = used;
        if (PyErr_Occurred())
            return false;
    }
    return true;
}

static PyObject *follow(Census *self, PyObject *arguments)
{
    Py_buffer events, kinds;

    if (!PyArg_ParseTuple(arguments, "y*y*", &events, &kinds))
        return NULL;
    self->kinds = kinds.buf;
    self->kind_count = kinds.len;
    for (size_t index = 0, count = events.len / sizeof(SpanEvent); index < count; index += LOT) {
        if (!has_room(&self->calls, LOT * sizeof(Call)) ||
            !has_room(&self->levels, LOT * sizeof(Level)) ||
            !has_room(&self->shares, LOT * sizeof(Share)) ||
            !has_room(&self->entry_times, LOT * 16))
            break;
        census_follow(self, (const SpanEvent *)events.buf + index, Py_MIN(count - index, LOT));
    }
    self->kind_count = 0;
    PyBuffer_Release(&events);
    PyBuffer_Release(&kinds);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *list_of(const Buffer *ranking)
{
    PyObject *list = PyList_New(LENGTH(ranking, Ranked));

    for (size_t index = 0; list && index < LENGTH(ranking, Ranked); index++)
        PyList_SET_ITEM(list, index, Py_NewRef(ITEMS(ranking, Ranked)[index].call));
    return list;
}

static PyObject *finish(Census *self, PyObject *Py_UNUSED(arguments))
{
    const Buffer *rankings = self->rankings;
    Buffer values = {0};

    census_finish(self);
    FOR_EACH_ENTRY(entry, &self->values)
    {
        APPEND(&values, uint64_t, entry->second);
        APPEND(&values, uint64_t, entry->first - 1);
        APPEND(&values, uint64_t, entry->value);
    }
    PyObject *result =
        PyErr_Occurred()
            ? NULL
            : Py_BuildValue("LLL(LLL)(LLL)NNN(NNNNN)", self->entries, self->count, self->cut_count,
                            self->total[INSTRUCTIONS], self->total[WAITED], self->total[TIME],
                            self->cut_total[INSTRUCTIONS], self->cut_total[WAITED],
                            self->cut_total[TIME], buffer_take(&values),
                            buffer_take(&self->entry_times),
                            PyBytes_FromStringAndSize(self->paths.data, self->paths.size),
                            list_of(&rankings[INSTRUCTIONS]), list_of(&rankings[WAITED]),
                            list_of(&rankings[TIME]), list_of(&rankings[CUT_SHORT]),
                            list_of(&rankings[BY_CHANCE]));
    buffer_free(&values);
    return result;
}

PyTypeObject CensusType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.answers._native.Census",
    .tp_basicsize = sizeof(Census),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = census_new,
    .tp_dealloc = (destructor)census_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"follow", (PyCFunction)follow, METH_VARARGS, NULL},
            {"finish", (PyCFunction)finish, METH_NOARGS, NULL},
            {0},
        },
};
