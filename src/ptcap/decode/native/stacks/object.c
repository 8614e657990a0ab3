/* The Python face of the stack engine. _native.pyi describes it. */
#include "irregular.h"
#include "summary.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    Tally tally;
} TallyObject;

typedef struct {
    PyObject_HEAD
    Spans spans;
} SpansObject;

typedef struct {
    PyObject_HEAD
    Stack stack;
    TallyObject *sum;
    SpansObject *spans;
    uint64_t before; /* the thread's instructions before the log that is being followed */
    bool busy;
} StackObject;

static PyObject *checked(void *object)
{
    if (PyErr_Occurred())
        Py_CLEAR(object);
    return object;
}

static PyObject *bytes_of(const Buffer *buffer)
{
    return PyBytes_FromStringAndSize(buffer->data, buffer->size);
}

static PyObject *tally_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    TallyObject *self = (TallyObject *)type->tp_alloc(type, 0);
    int has_tree;

    if (self && PyArg_ParseTuple(arguments, "p", &has_tree))
        tally_init(&self->tally, has_tree);
    return checked(self);
}

static void tally_dealloc(TallyObject *self)
{
    tally_free(&self->tally);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *tally_take(TallyObject *self, PyObject *Py_UNUSED(arguments))
{
    table_free(&self->tally.children);
    PyObject *taken =
        Py_BuildValue("NN", bytes_of(&self->tally.totals), bytes_of(&self->tally.nodes));
    tally_clear(&self->tally);
    return checked(taken);
}

PyTypeObject TallyType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Tally",
    .tp_basicsize = sizeof(TallyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = tally_new,
    .tp_dealloc = (destructor)tally_dealloc,
    .tp_methods = (PyMethodDef[]){{"take", (PyCFunction)tally_take, METH_NOARGS, NULL}, {0}},
};

static PyObject *spans_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"number_of", "clock",       "as_rows",     "least",   "deepest",
                            "window",    "least_wait",  "draws_waits", "by_time", "origin",
                            "callers",   "notes_marks", "marks",       NULL};
    SpansObject *self = (SpansObject *)type->tp_alloc(type, 0);
    PyObject *number_of, *callers = Py_None;
    const Mark *marks = NULL;
    Py_ssize_t size = 0;

    if (!self)
        return NULL;
    Spans *spans = &self->spans;
    spans->deepest = spans->last = UINT64_MAX;
    if (PyArg_ParseTupleAndKeywords(
            arguments, keywords, "O(KKKKK)|pKK(KK)KppKOpy#", names, &number_of, &spans->clock.shift,
            &spans->clock.mult, &spans->clock.zero, &spans->clock.cycles, &spans->clock.mask,
            &spans->as_rows, &spans->least, &spans->deepest, &spans->first, &spans->last,
            &spans->least_wait, &spans->draws_waits, &spans->by_time, &spans->origin, &callers,
            &spans->notes_marks, &marks, &size)) {
        for (size_t index = 0; index < size / sizeof(Mark); index++)
            APPEND(&spans->marks, Mark, marks[index].instructions, marks[index].time);
        spans->clock.shift %= 64;
        spans->number_of = Py_NewRef(number_of);
        spans->draws_callers = PyList_Check(callers);
        spans->callers = spans->draws_callers ? Py_NewRef(callers) : PyList_New(0);
    }
    return checked(self);
}

static void spans_dealloc(SpansObject *self)
{
    spans_free(&self->spans);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *spans_take(SpansObject *self, PyObject *Py_UNUSED(arguments))
{
    return buffer_take(&self->spans.kept);
}

static PyObject *take_marks(SpansObject *self, PyObject *Py_UNUSED(arguments))
{
    return buffer_take(&self->spans.marks);
}

static PyObject *too_short(SpansObject *self, PyObject *Py_UNUSED(arguments))
{
    return PyBytes_FromStringAndSize((char *)self->spans.too_short, sizeof self->spans.too_short);
}

#define SPANS_MEMBER(name, type, field) \
    {name, type, offsetof(SpansObject, spans.field), READONLY, 0}

PyTypeObject SpansType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Spans",
    .tp_basicsize = sizeof(SpansObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = spans_new,
    .tp_dealloc = (destructor)spans_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"take", (PyCFunction)spans_take, METH_NOARGS, NULL},
            {"take_marks", (PyCFunction)take_marks, METH_NOARGS, NULL},
            {"too_short", (PyCFunction)too_short, METH_NOARGS, NULL},
            {0},
        },
    .tp_members =
        (PyMemberDef[]){
            SPANS_MEMBER("callers", T_OBJECT, callers),
            SPANS_MEMBER("position", T_ULONGLONG, now.position),
            SPANS_MEMBER("too_deep", T_ULONGLONG, too_deep),
            {0},
        },
};

/* `object` if it has the type, and NULL for None or on error. */
static void *optional(PyObject *object, PyTypeObject *type)
{
    if (object != Py_None && !PyObject_TypeCheck(object, type))
        PyErr_Format(PyExc_TypeError, "expected a %s", type->tp_name);
    return object == Py_None || PyErr_Occurred() ? NULL : Py_NewRef(object);
}

static PyObject *stack_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"host", "deepest", "has_pointers", "tally", "spans", "parking", NULL};
    PyObject *host, *sum = Py_None, *spans = Py_None, *parking = Py_None;
    unsigned deepest;
    int has_pointers;

    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OIp|OOO", names, &host, &deepest,
                                     &has_pointers, &sum, &spans, &parking))
        return NULL;
    StackObject *self = (StackObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Stack *stack = &self->stack;
    self->sum = optional(sum, &TallyType);
    self->spans = optional(spans, &SpansType);
    stack_init(stack, self->sum && self->sum->tally.nodes.size);
    stack->sum = self->sum ? &self->sum->tally : NULL;
    stack->spans = self->spans ? &self->spans->spans : NULL;
    stack->host = Py_NewRef(host);
    stack->has_pointers = has_pointers;
    stack->deepest = Py_MAX(deepest, 1);
    if (stack->frames && (size_t)(stack->limit - stack->frames) > stack->deepest)
        stack->limit = stack->frames + stack->deepest;
    stack->parking = optional(parking, &ParkingType);
    stack->is_surveying = stack->parking != NULL;
    if (stack->is_surveying)
        stack->handovers = PyDict_New();
    else
        stack->parking = (Parking *)PyType_GenericNew(&ParkingType, NULL, NULL);
    return checked(self);
}

static void stack_dealloc(StackObject *self)
{
    stack_free(&self->stack);
    Py_XDECREF(self->sum);
    Py_XDECREF(self->spans);
    Py_TYPE(self)->tp_free(self);
}

/* A stack calls back into Python, and is of no use after a failure. */
static bool begin(StackObject *self)
{
    if (self->busy)
        PyErr_SetString(PyExc_RuntimeError, "the stack is in use, or has failed");
    return self->busy ? false : (self->busy = true);
}

static PyObject *end(StackObject *self, PyObject *result)
{
    self->busy = PyErr_Occurred();
    return checked(result);
}

static ALWAYS_INLINE void advance(Stack *stack, uint64_t instructions, uint64_t tsc)
{
    stack_advance(stack, instructions, tsc);
    if (stack->spans)
        spans_move(stack->spans, instructions, tsc);
}

static bool follow_record(StackObject *self, const Record *record, size_t index, PyObject *bulk)
{
    Stack *stack = &self->stack;
    uint64_t instructions = self->before + record->instructions;

    if (record->kind == RECORD_SUMMARY) {
        size_t size = PyBytes_GET_SIZE(bulk), at = Py_MIN(record->bulk_offset & ~7ull, size);
        summary_apply(stack, PyBytes_AS_STRING(bulk) + at, size - at, self->before);
        stack->instructions = instructions;
        stack->tsc = Py_MAX(stack->tsc, record->time);
        return true;
    }
    bool was_away = stack->state == THREAD_SUSPENDED || stack->state == THREAD_INTERRUPTED;
    if (stack->spans && record->kind == RECORD_RESUME && was_away)
        spans_wait(stack->spans, stack->state == THREAD_INTERRUPTED, record->earlier_time,
                   record->time);
    advance(stack, instructions, record->time);
    if (stack->spans && record->kind == RECORD_GAP)
        spans_mark_gap(stack->spans, index);
    return stack_follow(stack, record);
}

static PyObject *follow(StackObject *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"log", "bulk", "start", "instructions", "tsc", "patience", NULL};
    unsigned long long most = UINT64_MAX, latest = UINT64_MAX, index = 0;
    PyObject *log, *bulk;
    int patience = WAIT_FOR_NOTHING;

    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "SS|KKKi", names, &log, &bulk, &index,
                                     &most, &latest, &patience) ||
        !begin(self))
        return NULL;
    const Record *records = (const Record *)PyBytes_AS_STRING(log);
    size_t count = PyBytes_GET_SIZE(log) / sizeof(Record);
    for (size_t first = index; index < count; index++) {
        const Record *record = &records[index];
        self->stack.patience = !self->stack.is_surveying ? WAIT_FOR_NOTHING
                               : index > first           ? WAIT_FOR_ITS_ADDRESS
                                                         : patience;
        bool is_branch = self->stack.pointer.is_known && record->kind != RECORD_SLOT;
        if (self->before + record->instructions > most || (is_branch && record->time > latest) ||
            !follow_record(self, record, index, bulk) || PyErr_Occurred())
            break;
    }
    /* Go lets go of a goroutine long before it jumps to the next, and may sleep in between. */
    Stack *stack = &self->stack;
    if (stack->is_surveying && index < count && !stack->pointer.has_parked &&
        running(top(stack))->flags & BLOCK_SWITCHES) {
        park_copy(stack);
        stack->pointer.has_parked = true;
    }
    return end(self, PyLong_FromUnsignedLongLong(index));
}

static PyObject *move_on(StackObject *self, PyObject *arguments)
{
    unsigned long long instructions, tsc;

    if (!PyArg_ParseTuple(arguments, "KK", &instructions, &tsc) || !begin(self))
        return NULL;
    advance(&self->stack, self->before += instructions, tsc);
    return end(self, Py_NewRef(Py_None));
}

static PyObject *clear(StackObject *self, PyObject *Py_UNUSED(arguments))
{
    if (!begin(self))
        return NULL;
    stack_clear(&self->stack);
    return end(self, Py_NewRef(Py_None));
}

static PyObject *frames(StackObject *self, PyObject *Py_UNUSED(arguments))
{
    const Stack *stack = &self->stack;
    return PyBytes_FromStringAndSize((char *)(stack->frames + 1),
                                     (top(stack) - stack->frames) * sizeof(Frame));
}

static PyObject *copy(StackObject *self, PyObject *host)
{
    const Stack *old = &self->stack;
    StackObject *other = (StackObject *)PyObject_CallFunction(
        (PyObject *)Py_TYPE(self), "OIi", host, (unsigned)old->deepest, old->has_pointers);

    if (!other)
        return NULL;
    Stack *new = &other->stack;
    stack_restore(new, old->frames, top(old) + 1 - old->frames);
    parking_copy(new->parking, old->parking);
    other->before = self->before;
    new->instructions = old->instructions;
    new->tsc = old->tsc;
    new->state = old->state;
    new->word_bits = old->word_bits;
    new->expected = old->expected;
    new->has_switched = old->has_switched;
    new->first_was_call = old->first_was_call;
    new->pointer = old->pointer;
    new->handovers = Py_XNewRef(old->handovers);
    return checked(other);
}

static PyObject *bytes_held(StackObject *self, void *Py_UNUSED(closure))
{
    const Stack *stack = &self->stack;
    size_t count = top(stack) - stack->frames + stack->parking->frames;
    return PyLong_FromSize_t(count * (sizeof(Frame) + 2 * sizeof(Entry)));
}

#define STACK_MEMBER(name, type) {#name, type, offsetof(StackObject, stack.name), READONLY, NULL}

PyTypeObject StackType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Stack",
    .tp_basicsize = sizeof(StackObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = stack_new,
    .tp_dealloc = (destructor)stack_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"follow", (PyCFunction)(void *)follow, METH_VARARGS | METH_KEYWORDS, NULL},
            {"move_on", (PyCFunction)move_on, METH_VARARGS, NULL},
            {"clear", (PyCFunction)clear, METH_NOARGS, NULL},
            {"frames", (PyCFunction)frames, METH_NOARGS, NULL},
            {"copy", (PyCFunction)copy, METH_O, NULL},
            {0},
        },
    .tp_members =
        (PyMemberDef[]){
            STACK_MEMBER(instructions, T_ULONGLONG),
            STACK_MEMBER(tsc, T_ULONGLONG),
            STACK_MEMBER(state, T_UINT),
            STACK_MEMBER(word_bits, T_UINT),
            STACK_MEMBER(expected, T_ULONGLONG),
            STACK_MEMBER(first_was_call, T_INT),
            STACK_MEMBER(guesses, T_ULONGLONG),
            STACK_MEMBER(handovers, T_OBJECT),
            {"callers", T_OBJECT, offsetof(StackObject, stack.callers), 0, NULL},
            {0},
        },
    .tp_getset = (PyGetSetDef[]){{"bytes_held", (getter)bytes_held, NULL, NULL, NULL}, {0}},
};
