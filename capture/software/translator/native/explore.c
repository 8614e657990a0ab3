#include "explore.h"

#define GS 0x65
#define SHORTEST_RIP_RELATIVE 6
#define QUEUE 256

PyObject *kinds;

static struct {
    PyObject *code, *len, *ip, *position, *near_branch_target;
    PyObject *is_ip_rel_memory_operand, *ip_rel_memory_address;
} names;

bool explore_init(void)
{
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    return INTERN(code) && INTERN(len) && INTERN(ip) && INTERN(position) &&
           INTERN(near_branch_target) && INTERN(is_ip_rel_memory_operand) &&
           INTERN(ip_rel_memory_address);
}

/* Takes over a call's result, which is a number or NULL. */
static uint64_t number(struct assembler *a, PyObject *result)
{
    uint64_t value = result ? PyLong_AsUnsignedLongLongMask(result) : 0;

    a->failed |= !result;
    Py_XDECREF(result);
    return value;
}

static void set_number(struct assembler *a, PyObject *object, PyObject *name, uint64_t value)
{
    PyObject *boxed = PyLong_FromUnsignedLongLong(value);

    a->failed |= !boxed || PyObject_SetAttr(object, name, boxed);
    Py_XDECREF(boxed);
}

/* Fills in `next`, whose ip is set. Returns false if it cannot be translated. */
static bool describe(struct assembler *a, const struct source *source, PyObject *decoded,
                     struct instruction *next)
{
#define FIELD(name) number(a, PyObject_GetAttr(decoded, names.name))
    uint64_t code = FIELD(code), size = FIELD(len);

    if (a->failed || code >= (uint64_t)PyBytes_GET_SIZE(kinds))
        return false;
    next->kind = PyBytes_AS_STRING(kinds)[code];
    next->next = next->ip + size;
    next->bytes = source->code + (next->ip - source->address);
    if (next->kind > SYSCALL || has_prefix(next, GS) || (next->kind == SYSCALL && size != 2))
        return false;
    if (next->kind >= CONDITIONAL && next->kind <= CALL)
        next->target = FIELD(near_branch_target);
    else if ((next->rip_relative =
                  size >= SHORTEST_RIP_RELATIVE && FIELD(is_ip_rel_memory_operand)))
        next->target = FIELD(ip_rel_memory_address);
    if (source->may_store != Py_None && !a->failed)
        next->stores = number(a, PyObject_CallOneArg(source->may_store, decoded));
    return !a->failed;
}

static void read_block(struct assembler *a, const struct source *source, uint64_t ip,
                       struct block *block)
{
    unsigned branches = 0;

    block->count = 0;
    block->can_change = source->may_store != Py_None;
    set_number(a, source->decoder, names.position, ip - source->address);
    set_number(a, source->decoder, names.ip, ip);
    for (PyObject *decoded; !a->failed && block->count < MOST_INSTRUCTIONS &&
                            (decoded = PyIter_Next(source->decoder));) {
        struct instruction next = {.ip = ip};
        bool usable = describe(a, source, decoded, &next);

        Py_DECREF(decoded);
        if (!usable)
            return;
        block->instructions[block->count++] = next;
        ip = next.next;
        if (next.kind > COUNTED)
            return;
        if (next.kind != PLAIN && (++branches == MOST_BRANCHES || is_translated(a, ip)))
            return;
    }
}

/* Addresses to translate: likely ones first, in the order found, and then the others. */
struct agenda {
    uint64_t likely[QUEUE], possible[QUEUE];
    unsigned likely_count, likely_done, possible_count, possible_done;
};

static bool contains(const struct source *source, uint64_t ip)
{
    return ip - source->address < (uint64_t)source->size;
}

static void expect(struct assembler *a, const struct source *source, struct agenda *agenda,
                   uint64_t ip, PyObject *beyond)
{
    if (contains(source, ip) && agenda->likely_count < QUEUE) {
        agenda->likely[agenda->likely_count++] = ip;
    } else if (!is_translated(a, ip)) {
        PyObject *address = PyLong_FromUnsignedLongLong(ip);

        a->failed |= !address || PyList_Append(beyond, address);
        Py_XDECREF(address);
    }
}

static void plan(struct assembler *a, const struct source *source, struct agenda *agenda,
                 const struct block *block, PyObject *beyond)
{
    const struct instruction *last = &block->instructions[block->count - 1];

    for (const struct instruction *next = block->instructions; next <= last; next++)
        if (next->kind == CONDITIONAL && contains(source, next->target) &&
            agenda->possible_count < QUEUE)
            agenda->possible[agenda->possible_count++] = next->target;
    if (last->kind == JUMP || last->kind == CALL)
        expect(a, source, agenda, last->target, beyond);
    if (last->kind == CALL || last->kind == INDIRECT_CALL)
        add_landing(a, last->next);
    if (last->kind != JUMP && last->kind != INDIRECT_JUMP && last->kind != NEAR_RETURN)
        expect(a, source, agenda, last->next, beyond);
}

void explore(struct assembler *a, const struct source *source, uint64_t ip, unsigned budget,
             PyObject *beyond)
{
    struct agenda agenda;
    struct block block;

    agenda.likely_count = agenda.likely_done = agenda.possible_count = agenda.possible_done = 0;
    while (budget && !a->failed && a->used + LARGEST_TRANSLATION <= a->size) {
        block.count = 0;
        if (!is_translated(a, ip))
            read_block(a, source, ip, &block);
        if (block.count && !a->failed) {
            uint64_t size = block.instructions[block.count - 1].next - ip;

            a->born = number(a, PyLong_Check(source->born)
                                    ? Py_NewRef(source->born)
                                    : PyObject_CallFunction(source->born, "K", size));
            if (a->failed)
                return;
            translate_block(a, &block);
            plan(a, source, &agenda, &block, beyond);
            budget--;
        }
        if (agenda.likely_done < agenda.likely_count)
            ip = agenda.likely[agenda.likely_done++];
        else if (agenda.possible_done < agenda.possible_count)
            ip = agenda.possible[agenda.possible_done++];
        else
            return;
    }
}
