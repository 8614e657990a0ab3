/* Turns the recipes of capture/values/recipes.py into code that logs those values. */
#include "block.h"

enum { RAX, RCX, R11 = 11, FIRST_XMM = 16, FIRST_ON_STACK = 32, IS_STRING = 0x80 };

struct recipe {
    uint8_t id;
    uint8_t awaits; /* which of the tables of return addresses, from 1, or else 0 */
    uint8_t sources[];
};

static void load_into_rax(struct unit *unit, unsigned source)
{
    if (source == RAX || source == RCX || source == R11) {
        APPEND(unit, 0x65, 0x48, 0x8b, 0x04, 0x25); /* mov rax, gs:[slot] */
        append32(unit, source == RAX ? SLOT_RAX : source == RCX ? SLOT_RCX : SLOT_R11);
    } else if (source < FIRST_XMM) {
        APPEND(unit, 0x48 | source >> 3, 0x8b, 0xc0 | (source & 7)); /* mov rax, register */
    } else if (source < FIRST_ON_STACK) {
        APPEND(unit, 0x66, 0x48, 0x0f, 0x7e, 0xc0 | (source & 7) << 3); /* movq rax, xmm */
    } else {
        APPEND(unit, 0x48, 0x8b, 0x84, 0x24); /* mov rax, [rsp + offset] */
        append32(unit, 8 + 8 * (source - FIRST_ON_STACK));
    }
}

static const struct recipe *recipe_in(PyObject *bytes)
{
    return (const struct recipe *)PyBytes_AS_STRING(bytes);
}

static uint32_t table_of(PyObject *recipe)
{
    return HOME_AWAITED + (recipe_in(recipe)->awaits - 1) * AWAITED_SIZE;
}

/* rax and rcx have been saved. */
static void log_values(struct unit *unit, uint64_t ip, PyObject *bytes)
{
    const struct recipe *recipe = recipe_in(bytes);
    uint8_t *code = begin(unit, T_OPEN_VALUES, ip);

    point(unit, HOLE(code, OPEN_VALUES, TRAP), UNIT_TRAP);
    for (size_t i = 0; i < PyBytes_GET_SIZE(bytes) - sizeof *recipe; i++) {
        load_into_rax(unit, recipe->sources[i] & ~IS_STRING);
        append_template(unit, T_PUT_WORD);
        if (recipe->sources[i] & IS_STRING)
            begin(unit, T_PUT_STRING, ip);
    }
    code = append_template(unit, T_CLOSE_VALUES);
    put32(HOLE(code, CLOSE_VALUES, WORD), LOG_VALUES << 4 | (uint32_t)recipe->id << 24);
}

void log_arguments(struct unit *unit, uint64_t ip, PyObject *recipe)
{
    begin(unit, T_FETCH, ip);
    if (recipe_in(recipe)->awaits) {
        uint8_t *code = begin(unit, T_AWAIT, ip);

        point(unit, HOLE(code, AWAIT, HOME), UNIT_HOME);
        put32(HOLE(code, AWAIT, TABLE), table_of(recipe));
    }
    log_values(unit, ip, recipe);
    begin(unit, T_UNFETCH, ip);
}

void log_results(struct unit *unit, uint64_t ip, PyObject *recipes)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(recipes); i++) {
        PyObject *recipe = PyTuple_GET_ITEM(recipes, i);

        begin(unit, T_FETCH, ip);
        uint8_t *code = begin(unit, T_IF_AWAITED, ip);

        point(unit, HOLE(code, IF_AWAITED, HOME), UNIT_HOME);
        put32(HOLE(code, IF_AWAITED, TABLE), table_of(recipe));
        log_values(unit, ip, recipe);
        point(unit, HOLE(code, IF_AWAITED, ELSE), unit->header->used);
        begin(unit, T_UNFETCH, ip);
    }
}
