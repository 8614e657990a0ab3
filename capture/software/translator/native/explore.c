#include "explore.h"

#define GS 0x65
#define SHORTEST_RIP_RELATIVE 6
#define QUEUE 256
#define LONGEST_BEFORE_JUMP 32 /* instructions, so that a block copies little of others */

static struct {
    PyObject *code, *len, *ip, *position, *near_branch_target;
    PyObject *is_ip_rel_memory_operand, *ip_rel_memory_address, *rflags_read;
} names;

bool explore_init(void)
{
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    return INTERN(code) && INTERN(len) && INTERN(ip) && INTERN(position) &&
           INTERN(near_branch_target) && INTERN(is_ip_rel_memory_operand) &&
           INTERN(ip_rel_memory_address) && INTERN(rflags_read);
}

/* Takes over a call's result, which is a number or NULL. */
static uint64_t number(struct unit *unit, PyObject *result)
{
    uint64_t value = result ? PyLong_AsUnsignedLongLongMask(result) : 0;

    unit->failed |= !result;
    Py_XDECREF(result);
    return value;
}

static void set_number(struct unit *unit, PyObject *object, PyObject *name, uint64_t value)
{
    PyObject *boxed = PyLong_FromUnsignedLongLong(value);

    unit->failed |= !boxed || PyObject_SetAttr(object, name, boxed);
    Py_XDECREF(boxed);
}

/* Fills in `next`, whose ip is set. Returns false if it cannot be translated. */
static bool describe(struct unit *unit, const struct source *source, PyObject *decoded,
                     struct instruction *next)
{
#define FIELD(name) number(unit, PyObject_GetAttr(decoded, names.name))
    uint64_t code = FIELD(code), size = FIELD(len);

    if (unit->failed || code >= (uint64_t)PyBytes_GET_SIZE(source->kinds))
        return false;
    next->kind = PyBytes_AS_STRING(source->kinds)[code];
    next->next = next->ip + size;
    next->bytes = source->code + (next->ip - source->address);
    if (next->kind > SYSCALL || has_prefix(next, GS) || (next->kind == SYSCALL && size != 2))
        return false;
    if (next->kind >= CONDITIONAL && next->kind <= CALL)
        next->target = FIELD(near_branch_target);
    else if ((next->rip_relative =
                  size >= SHORTEST_RIP_RELATIVE && FIELD(is_ip_rel_memory_operand)))
        next->target = FIELD(ip_rel_memory_address);
    if (unit->header->kind == RELOCATABLE && !fits_32(next->target))
        return false;
    if (source->may_store != Py_None && !unit->failed)
        next->stores = number(unit, PyObject_CallOneArg(source->may_store, decoded));
    return !unit->failed;
}

static PyObject *recipe_at(struct unit *unit, const struct source *source, uint64_t ip)
{
    if (!PyDict_GET_SIZE(source->entries))
        return NULL;
    PyObject *key = PyLong_FromUnsignedLongLong(ip);
    PyObject *recipe = key ? PyDict_GetItem(source->entries, key) : NULL;

    unit->failed |= !key;
    Py_XDECREF(key);
    return recipe;
}

static bool contains(const struct source *source, uint64_t ip)
{
    return ip - source->address < (uint64_t)source->size;
}

static void seek(struct unit *unit, const struct source *source, uint64_t ip)
{
    set_number(unit, source->decoder, names.position, ip - source->address);
    set_number(unit, source->decoder, names.ip, ip);
}

/* Whether the block goes on at the target of this jump. A private one is retired by its range. */
static bool follows(struct unit *unit, const struct source *source, const struct block *block,
                    const struct instruction *jump)
{
    if (jump->kind != JUMP || unit->header->kind == PRIVATE || block->count > LONGEST_BEFORE_JUMP)
        return false;
    for (unsigned i = 0; i < block->count; i++)
        if (block->instructions[i].ip == jump->target)
            return false;
    return contains(source, jump->target) && !recipe_at(unit, source, jump->target);
}

/* The slot through which this direct branch's target jumps on, or 0. */
static uint64_t slot_behind(struct unit *unit, const struct source *source,
                            const struct instruction *branch)
{
    if ((branch->kind != JUMP && branch->kind != CALL) || source->slot_of == Py_None ||
        branch->target == branch->next || !unit_covers(unit, branch->target))
        return 0;
    uint64_t slot = number(unit, PyObject_CallFunction(source->slot_of, "K", branch->target));

    return unit->header->kind == FIXED || fits_32(slot) ? slot : 0;
}

static void read_block(struct unit *unit, const struct source *source, uint64_t ip,
                       struct block *block)
{
    unsigned branches = 0;

    block->count = block->slot = 0;
    block->can_change = source->may_store != Py_None;
    block->arguments = recipe_at(unit, source, ip);
    block->results = source->results;
    seek(unit, source, ip);
    for (PyObject *decoded; !unit->failed && block->count < MOST_INSTRUCTIONS &&
                            (decoded = PyIter_Next(source->decoder));) {
        struct instruction next = {.ip = ip};
        bool usable = describe(unit, source, decoded, &next);

        Py_DECREF(decoded);
        if (!usable)
            return;
        block->instructions[block->count++] = next;
        ip = next.next;
        if (follows(unit, source, block, &next)) {
            seek(unit, source, ip = next.target);
        } else if (next.kind > COUNTED || (next.kind != PLAIN && ++branches == MOST_BRANCHES)) {
            block->slot = slot_behind(unit, source, &next);
            return;
        }
    }
}

/* Places to translate: likely ones first, in the order found, and then the others. */
struct agenda {
    struct place likely[QUEUE], possible[QUEUE];
    unsigned likely_count, likely_done, possible_count, possible_done;
};

bool ignores_flags(struct unit *unit, const struct source *source, struct instruction *next)
{
    if (!contains(source, next->ip))
        return false;
    seek(unit, source, next->ip);
    PyObject *decoded = unit->failed ? NULL : PyIter_Next(source->decoder);
    bool result = decoded && describe(unit, source, decoded, next) && !FIELD(rflags_read);

    Py_XDECREF(decoded);
    return result;
}

static void expect(struct unit *unit, const struct source *source, struct agenda *agenda,
                   struct place place, PyObject *beyond)
{
    if (contains(source, place.ip) && agenda->likely_count < QUEUE) {
        agenda->likely[agenda->likely_count++] = place;
    } else if (unit_covers(unit, place.ip) && !block_at(unit, place.ip)) {
        PyObject *pair = Py_BuildValue("Ki", (unsigned long long)place.ip, place.needs_landing);

        unit->failed |= !pair || PyList_Append(beyond, pair);
        Py_XDECREF(pair);
    }
}

static void plan(struct unit *unit, const struct source *source, struct agenda *agenda,
                 const struct block *block, PyObject *beyond)
{
    const struct instruction *last = &block->instructions[block->count - 1];

    for (const struct instruction *next = block->instructions; next <= last; next++)
        if (next->kind == CONDITIONAL && contains(source, next->target) &&
            agenda->possible_count < QUEUE)
            agenda->possible[agenda->possible_count++] = (struct place){next->target, false};
    if ((last->kind == JUMP || last->kind == CALL) && !block->slot)
        expect(unit, source, agenda, (struct place){last->target, false}, beyond);
    if (last->kind != JUMP && last->kind != INDIRECT_JUMP && last->kind != NEAR_RETURN)
        expect(unit, source, agenda, (struct place){last->next, last->kind > COUNTED}, beyond);
}

/* Returns whether the block is new. */
static bool translate(struct unit *unit, const struct source *source, struct place place,
                      struct block *block)
{
    bool is_new = !block_at(unit, place.ip);
    uint32_t landing = 0;

    if (is_new) {
        read_block(unit, source, place.ip, block);
        if (!block->count || unit->failed)
            return false;
        uint64_t size = block->instructions[block->count - 1].next - place.ip;

        block->born = number(unit, PyLong_Check(source->born)
                                       ? Py_NewRef(source->born)
                                       : PyObject_CallFunction(source->born, "K", size));
    }
    if (unit->failed)
        return false;
    if (source->counting.covered) {
        translate_counting(unit, source, place.ip, place.needs_landing, is_new ? block : NULL);
        return is_new;
    }
    if (place.needs_landing && !has_landing(unit, place.ip))
        landing = append_landing(unit, place.ip, is_new);
    if (is_new)
        publish_block(unit, place.ip, translate_block(unit, block));
    if (landing)
        publish_landing(unit, place.ip, landing);
    return is_new;
}

void explore(struct unit *unit, const struct source *source, struct place place, unsigned budget,
             PyObject *beyond)
{
    struct agenda agenda;
    struct block block;

    agenda.likely_count = agenda.likely_done = agenda.possible_count = agenda.possible_done = 0;
    while (budget && !unit->failed && unit->header->used + LARGEST_TRANSLATION <= unit->capacity) {
        if (translate(unit, source, place, &block)) {
            plan(unit, source, &agenda, &block, beyond);
            budget--;
        }
        if (agenda.likely_done < agenda.likely_count)
            place = agenda.likely[agenda.likely_done++];
        else if (agenda.possible_done < agenda.possible_count)
            place = agenda.possible[agenda.possible_done++];
        else
            return;
    }
}
