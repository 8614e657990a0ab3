/* The Python face of the decoder. _native.pyi describes it. */
#include "flow.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    Py_buffer data, pointers, spans;
    bool busy;
    Flow flow;
} FlowObject;

static void flow_dealloc(FlowObject *self)
{
    output_free(&self->flow.output);
    buffer_free(&self->flow.space.windows);
    Py_XDECREF(self->flow.space.host);
    Py_XDECREF(self->flow.space.graphs);
    PyBuffer_Release(&self->data);
    PyBuffer_Release(&self->pointers);
    PyBuffer_Release(&self->spans);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *flow_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"data",  "host", "mode",    "limit",    "errata", "has_branches",
                            "clock", "time", "returns", "pointers", "spans",  NULL};
    FlowObject *self = (FlowObject *)type->tp_alloc(type, 0);
    PyObject *host, *returns;
    ClockSettings clock;
    unsigned mode, errata;
    int has_branches;

    if (!self)
        return NULL;
    Flow *flow = &self->flow;
    if (PyArg_ParseTupleAndKeywords(arguments, keywords, "y*OIKIp(KIIII)KO!|y*y*", names,
                                    &self->data, &host, &mode, &flow->limit, &errata, &has_branches,
                                    &clock.reference, &clock.mtc_shift, &clock.crystal_numerator,
                                    &clock.crystal_denominator, &clock.nominal_ratio, &flow->time,
                                    &PyTuple_Type, &returns, &self->pointers, &self->spans)) {
        if (self->pointers.buf && (uintptr_t)self->pointers.buf % sizeof(uint64_t) == 0)
            pointers_init(&flow->pointers, self->pointers.buf, self->pointers.len, self->spans.buf,
                          self->spans.len);
        clock.mtc_shift %= 16;
        event_reader_init(&flow->events, self->data.buf, self->data.len, errata);
        flow->events.clock = (Clock){.settings = clock, .now = flow->time};
        flow->has_branches = has_branches;
        flow->defers = errata & ERRATUM_BDM64; /* as every Broadwell does */
        flow->bits = NO_BITS;
        flow->word_bits = 64;
        flow->space.host = Py_NewRef(host);
        flow->space.graphs = PyDict_New();
        output_init(&flow->output, mode);
        for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(returns); index++)
            returns_push(&flow->returns,
                         PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(returns, index)), NULL);
    }
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* A flow calls back into Python, and is of no use after a failure. */
static bool begin(FlowObject *self)
{
    if (self->busy)
        PyErr_SetString(PyExc_RuntimeError, "the flow is running, or has failed");
    return self->busy ? false : (self->busy = true);
}

static PyObject *end(FlowObject *self, PyObject *result)
{
    if (PyErr_Occurred())
        Py_CLEAR(result);
    self->busy = !result;
    return result;
}

static PyObject *run(FlowObject *self, PyObject *until)
{
    if (!begin(self))
        return NULL;
    self->flow.until = PyLong_AsUnsignedLongLong(until);
    return end(self, PyLong_FromLong(flow_run(&self->flow)));
}

static PyObject *go_on_with(FlowObject *self, PyObject *data)
{
    PacketReader *packets = &self->flow.events.packets;
    Py_buffer view;

    if (!begin(self) || PyObject_GetBuffer(data, &view, PyBUF_SIMPLE))
        return NULL;
    PyBuffer_Release(&self->data);
    self->data = view;
    packets->at = packets->start = view.buf;
    packets->end = packets->start + view.len;
    self->flow.holding = false;
    return end(self, Py_NewRef(Py_None));
}

static PyObject *leave_thread(FlowObject *self, PyObject *Py_UNUSED(arguments))
{
    if (!begin(self))
        return NULL;
    flow_leave_thread(&self->flow);
    return end(self, Py_NewRef(Py_None));
}

static PyObject *forget(FlowObject *self, PyObject *arguments)
{
    unsigned long long first, last;

    if (!PyArg_ParseTuple(arguments, "KK", &first, &last) || !begin(self))
        return NULL;
    flow_commit(&self->flow);
    self->flow.place.block = NULL;
    memset(self->flow.returns.callers, 0, sizeof self->flow.returns.callers);
    space_forget(&self->flow.space, first, last);
    return end(self, Py_NewRef(Py_None));
}

static PyObject *take(FlowObject *self, PyObject *Py_UNUSED(arguments))
{
    return begin(self) ? end(self, output_take(&self->flow.output, self->flow.time)) : NULL;
}

static PyObject *take_coverage(FlowObject *self, PyObject *Py_UNUSED(arguments))
{
    return begin(self) ? end(self, counts_take(&self->flow.output.counts, self->flow.space.graphs))
                       : NULL;
}

static PyObject *returns(FlowObject *self, PyObject *Py_UNUSED(arguments))
{
    const Returns *stack = &self->flow.returns;
    uint64_t kept[RETURNS];

    for (unsigned index = 0; index < stack->depth; index++)
        kept[index] = stack->ring[(stack->top - stack->depth + index) % RETURNS];
    return Py_BuildValue("y#KNN", kept, (Py_ssize_t)(stack->depth * sizeof *kept), stack->borrowed,
                         PyBool_FromLong(stack->severed), PyBool_FromLong(stack->wanting));
}

static PyTypeObject FlowType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Flow",
    .tp_basicsize = sizeof(FlowObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = flow_new,
    .tp_dealloc = (destructor)flow_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"run", (PyCFunction)run, METH_O, NULL},
            {"go_on_with", (PyCFunction)go_on_with, METH_O, NULL},
            {"leave_thread", (PyCFunction)leave_thread, METH_NOARGS, NULL},
            {"forget", (PyCFunction)forget, METH_VARARGS, NULL},
            {"take", (PyCFunction)take, METH_NOARGS, NULL},
            {"take_coverage", (PyCFunction)take_coverage, METH_NOARGS, NULL},
            {"returns", (PyCFunction)returns, METH_NOARGS, NULL},
            {0},
        },
    .tp_members =
        (PyMemberDef[]){
            {"now", T_ULONGLONG, offsetof(FlowObject, flow.events.clock.now), READONLY, NULL},
            {"system_calls", T_ULONGLONG, offsetof(FlowObject, flow.system_calls), READONLY, NULL},
            {"graphs", T_OBJECT, offsetof(FlowObject, flow.space.graphs), READONLY, NULL},
            {0},
        },
};

extern PyMethodDef SCAN_FUNCTIONS[], X86_FUNCTIONS[];
extern PyTypeObject CountsType, PacketsType, ParkingType, SpansType, StackType, TallyType;

static void add_constants(PyObject *module)
{
    static const struct {
        const char *name;
        long value;
    } CONSTANTS[] = {
    /* clang-format off */
#define C(name) {#name, name},
#define X(name) C(ENDS_##name)
        ENDINGS(X)
#undef X
#define X(name) C(MODE_##name)
        MODES(X)
#undef X
#define X(name) C(RECORD_##name)
        RECORD_KINDS(X)
#undef X
#define X(name) C(GAP_##name)
        GAP_CAUSES(X)
#undef X
#define X(name) C(FRAME_##name)
        FRAME_KINDS(X) X(GUESSED)
#undef X
        C(BLOCK_ENTRY) C(BLOCK_VAGUE) C(BLOCK_NOWHERE) C(BLOCK_STUB) C(BLOCK_BINDER) C(BLOCK_SAVES)
        C(BLOCK_SWITCHES)
        C(SPAN_UNWANTED) C(SPAN_SYSTEM_CALL) C(SPAN_INTERRUPTION) C(SPAN_ENTER) C(SPAN_LEAVE)
        C(SPAN_GAP) C(SPAN_CALLED) C(SPAN_SUSPENDED) C(SPAN_UNFINISHED) C(SPAN_HAS_GAP)
        C(THREAD_INTERRUPTED) C(THREAD_LOST)
        C(WAIT_FOR_NOTHING) C(WAIT_FOR_ITS_LIKE) C(WAIT_FOR_ITS_ADDRESS)
        C(STOP_END) C(STOP_FULL) C(STOP_CONTEXT)
        C(ERRATUM_BDM64) C(ERRATUM_SKD007) C(ERRATUM_SKD022) C(ERRATUM_SKL014) C(ERRATUM_SKZ84)
        /* clang-format on */
    };
    for (size_t index = 0; index < Py_ARRAY_LENGTH(CONSTANTS) && !PyErr_Occurred(); index++)
        PyModule_AddIntConstant(module, CONSTANTS[index].name, CONSTANTS[index].value);
#define X(name, text) text "\n"
    if (!PyErr_Occurred())
        PyModule_AddStringConstant(module, "PACKET_KINDS", PACKET_KINDS(X));
#undef X
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ptcap.decode._native",
                                     .m_size = -1, .m_methods = SCAN_FUNCTIONS};
    PyTypeObject *types[] = {&FlowType,  &GraphType, &ParkingType, &SpansType,
                             &StackType, &TallyType, &PacketsType, &CountsType};
    PyObject *module = PyModule_Create(&definition);

    if (module && !PyModule_AddFunctions(module, X86_FUNCTIONS))
        add_constants(module);
    for (size_t index = 0; index < Py_ARRAY_LENGTH(types) && !PyErr_Occurred(); index++)
        PyModule_AddType(module, types[index]);
    if (PyErr_Occurred())
        Py_CLEAR(module);
    return module;
}
