/* The Python face of the translator's inner loops. _native.pyi documents it. */
#include "explore.h"

#include <cpuid.h>

/* An O& converter from unit.py's Tables. The unit keeps its memory mapped meanwhile. */
static int to_unit(PyObject *tables, void *result)
{
    struct unit *unit = result;
    Py_buffer memory;

    *unit = (struct unit){0};
    if (!PyArg_ParseTuple(tables, "w*YY", &memory, &unit->blocks, &unit->pieces))
        return 0;
    unit->header = (struct header *)(unit->memory = memory.buf);
    unit->capacity = memory.len;
    PyBuffer_Release(&memory);
    return 1;
}

static PyObject *translate(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct unit unit;
    struct source source = {0};
    Py_ssize_t covered_size = 0;
    unsigned long long ip;
    unsigned budget;
    int needs_landing, is_checked = false;

    if (!PyArg_ParseTuple(args, "O&(OSy#KOO(O!O!)O)KpI|y#p", to_unit, &unit, &source.decoder,
                          &source.kinds, &source.code, &source.size, &source.address, &source.born,
                          &source.may_store, &PyDict_Type, &source.entries, &PyTuple_Type,
                          &source.results, &source.slot_of, &ip, &needs_landing, &budget,
                          &source.counting.covered, &covered_size, &is_checked))
        return NULL;
    source.counting.count = covered_size / sizeof(struct covered);
    source.counting.is_checked = is_checked;
    PyObject *beyond = PyList_New(0);

    if (beyond)
        explore(&unit, &source, (struct place){ip, needs_landing}, budget, beyond);
    if (PyErr_Occurred())
        Py_CLEAR(beyond);
    return beyond;
}

static PyObject *find(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct unit unit;
    unsigned long long ip;
    int needs_landing;

    if (!PyArg_ParseTuple(args, "O&Kp", to_unit, &unit, &ip, &needs_landing))
        return NULL;
    return PyLong_FromLong(needs_landing && !has_landing(&unit, ip) ? 0 : block_at(&unit, ip));
}

static PyObject *retire(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct unit unit;
    unsigned long long start, end;

    if (!PyArg_ParseTuple(args, "O&KK", to_unit, &unit, &start, &end))
        return NULL;
    for (uint64_t ip = start; ip < end; ip++)
        retire_block(&unit, ip);
    Py_RETURN_NONE;
}

/* The entry that is due next, as far as the piece and its template hold it. */
static PyObject *entry_of(const struct piece *piece, const uint8_t *code)
{
    uint8_t entry[8];

    if (piece->rounds) {
        put32(entry, rounds_word(piece->of_a_round >> 1, piece->of_a_round & 1, piece->rounds));
        return PyBytes_FromStringAndSize((const char *)entry, NEAR_SIZE);
    }
    if (piece->template == T_DISPATCH)
        return PyBytes_FromStringAndSize((const char *)HOLE(code, DISPATCH, WORD), 4);
    if (piece->template == T_CALL_OF_STUB) { /* the call alone, from the DISPATCH that follows */
        uint32_t word;

        memcpy(&word, HOLE(code + (piece[1].offset - piece->offset), DISPATCH, WORD), 4);
        put32(entry, word ^ (LOG_INDIRECT_CALL ^ LOG_NEAR_CALL) << 4);
        put32(entry + 4, piece->ip - (piece[1].ip + (word >> 24)));
        return PyBytes_FromStringAndSize((const char *)entry, sizeof entry);
    }
    if (piece->template != T_CALL_EXIT)
        return PyBytes_FromString("");
    memcpy(entry, HOLE(code, CALL_EXIT, WORD), 4);
    memcpy(entry + 4, HOLE(code, CALL_EXIT, DISPLACEMENT), 4);
    return PyBytes_FromStringAndSize((const char *)entry, sizeof entry);
}

static PyObject *locate(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct unit unit;
    unsigned offset;

    if (!PyArg_ParseTuple(args, "O&I", to_unit, &unit, &offset))
        return NULL;
    const struct piece *piece = piece_at(&unit, offset);

    if (!piece)
        return PyErr_Format(PyExc_ValueError, "the program jumped into the translator's memory");
    const struct mark *mark = mark_at(piece->template, offset - piece->offset);
    uint64_t ip = piece->ip + (mark->at == AT_COPY ? offset - piece->offset : 0);
    uint32_t saved = mark->saved | piece->has_r11 << SLOT_R11 / 8;

    return Py_BuildValue("iiIKiKN", mark->at, mark->unlog, saved, ip, piece->outcomes,
                         piece->ip - piece->into_block,
                         entry_of(piece, unit.memory + piece->offset));
}

static PyObject *locate_in_routines(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned offset;

    if (!PyArg_ParseTuple(args, "I", &offset))
        return NULL;
    const struct mark *mark = mark_at(T_ROUTINES, offset);

    return Py_BuildValue("iiI", mark->at, mark->unlog, mark->saved);
}

static PyObject *cpu_features(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    unsigned words[7] = {0}, other;

    __get_cpuid(1, &other, &other, &words[0], &words[1]);
    __get_cpuid_count(7, 0, &other, &words[2], &words[3], &words[4]);
    __get_cpuid(0x80000001, &other, &other, &words[5], &words[6]);
    return PyBytes_FromStringAndSize((const char *)words, sizeof words);
}

static PyMethodDef methods[] = {
    {"cpu_features", cpu_features, METH_NOARGS, NULL},
    {"translate", translate, METH_VARARGS, NULL},
    {"find", find, METH_VARARGS, NULL},
    {"retire", retire, METH_VARARGS, NULL},
    {"locate", locate, METH_VARARGS, NULL},
    {"locate_in_routines", locate_in_routines, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "ptcap.capture.software.translator._native",
    .m_methods = methods,
};

static bool add_layout(PyObject *module)
{
    /* clang-format off */
#define NUMBER(name) {#name, name}
#define ROUTINE(name) {"ROUTINES_" #name, ROUTINES_##name - ROUTINES}
    const struct {
        const char *name;
        long value;
    } numbers[] = {
        NUMBER(SLOT_FLAGS), NUMBER(SLOT_TRAP), NUMBER(SLOT_OLD_MASK), NUMBER(SLOT_INDEX),
        NUMBER(SLOT_TARGET), NUMBER(SLOT_WORD), NUMBER(SLOT_NUMBER), NUMBER(SLOT_CALLED),
        NUMBER(SLOT_IN_KERNEL), NUMBER(LOG_END), NUMBER(SLOTS_SIZE),
        NUMBER(HOME_GATES), NUMBER(HOME_DATA), NUMBER(HOME_PRIVATE), NUMBER(HOME_GUARD_COUNT),
        NUMBER(HOME_SCRATCH), NUMBER(HOME_GUARDS), NUMBER(HOME_DIRECTORY), NUMBER(HOME_TABLE),
        NUMBER(HOME_SIZE), NUMBER(MOST_GUARDS), NUMBER(MOST_BINDINGS), NUMBER(UNIT_NEGATED),
        NUMBER(UNIT_BUCKETS), NUMBER(TRAP_SIGNAL), NUMBER(LARGEST_TRANSLATION),
        NUMBER(SLOT_R10), NUMBER(SLOT_R11), NUMBER(RCX_IN_R11), NUMBER(HOME_AWAITED), NUMBER(AWAITED_SIZE),
        NUMBER(COUNTING_BITMAP), NUMBER(COUNTING_CODE),
        ROUTINE(SYSTEM_CALL), ROUTINE(TRAP), ROUTINE(SAVED), ROUTINE(BLOCKED), ROUTINE(SENT),
        ROUTINE(MAP),
    };
    /* clang-format on */
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (PyModule_AddIntConstant(module, numbers[i].name, numbers[i].value))
            return false;
    PyObject *code = PyBytes_FromStringAndSize((const char *)ROUTINES, ROUTINES_END - ROUTINES);
    bool added = code && !PyModule_AddObjectRef(module, "ROUTINES", code);

    Py_XDECREF(code);
    return added;
}

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = explore_init() ? PyModule_Create(&definition) : NULL;

    if (module && !add_layout(module))
        Py_CLEAR(module);
    return module;
}
