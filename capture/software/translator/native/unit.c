#include "unit.h"

enum { LINKED = 0xe9, UNLINKED = 0xbb };

/* After each link's template stands the offset of the link before, and then of a private block. */
#define NEXT_LINK (EXIT_END - EXIT_LINK)
#define BLOCK_OF_LINK (NEXT_LINK + 4)
#define IS_RETIRED (-1) /* a byte before each private block */
#define FEWEST_ENTRIES 1024

static uint32_t get32(const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof value);
    return value;
}

/* The entry for `ip`, or the free place where it belongs. */
static struct entry *probe(struct entry *table, size_t count, uint64_t ip)
{
    /* Neighbours stay near each other, so that a run touches less of a large table. */
    size_t at = ((ip >> 8) * 0x9e3779b97f4a7c15 >> 32) + (ip & 0xff);

    while (table[at & (count - 1)].key && table[at & (count - 1)].key != ip + 1)
        at++;
    return &table[at & (count - 1)];
}

static size_t places(const struct unit *unit)
{
    return PyByteArray_GET_SIZE(unit->blocks) / sizeof(struct entry);
}

static struct entry *find(const struct unit *unit, uint64_t ip)
{
    struct entry *table = (struct entry *)PyByteArray_AS_STRING(unit->blocks);
    struct entry *entry = places(unit) ? probe(table, places(unit), ip) : NULL;

    return entry && entry->key ? entry : NULL;
}

static bool grow_table(struct unit *unit)
{
    size_t before = places(unit), count = before ? 2 * before : FEWEST_ENTRIES;
    struct entry *old = PyMem_Malloc(before * sizeof *old);

    if (!old)
        return PyErr_NoMemory();
    memcpy(old, PyByteArray_AS_STRING(unit->blocks), before * sizeof *old);
    bool grown = !PyByteArray_Resize(unit->blocks, count * sizeof *old);

    if (grown) {
        struct entry *table = memset(PyByteArray_AS_STRING(unit->blocks), 0, count * sizeof *old);

        for (size_t i = 0; i < before; i++)
            if (old[i].key)
                *probe(table, count, old[i].key - 1) = old[i];
    }
    PyMem_Free(old);
    return grown;
}

struct entry *find_or_add(struct unit *unit, uint64_t ip)
{
    if (!unit->failed && unit->header->entries >= places(unit) / 4 * 3)
        unit->failed = !grow_table(unit);
    if (unit->failed)
        return NULL;
    struct entry *table = (struct entry *)PyByteArray_AS_STRING(unit->blocks);
    struct entry *entry = probe(table, places(unit), ip);

    unit->header->entries += !entry->key;
    entry->key = ip + 1;
    return entry;
}

void append(struct unit *unit, const void *code, size_t size)
{
    memcpy(end_of(unit), code, size);
    unit->header->used += size;
}

void append32(struct unit *unit, uint32_t value)
{
    append(unit, &value, sizeof value);
}

uint8_t *append_template(struct unit *unit, enum template_name name)
{
    uint8_t *code = end_of(unit);

    append(unit, template_code[name].start, template_code[name].end - template_code[name].start);
    return code;
}

static void add_piece(struct unit *unit, enum template_name name, uint64_t ip)
{
    struct piece piece = {
        .offset = unit->header->used,
        .template = name,
        .has_r11 = unit->has_r11,
        .outcomes = log_word(0, unit->branches, unit->taken, 0),
        .of_a_round = unit->of_a_round,
        .rounds = unit->rounds,
        .into_block = ip - unit->start,
        .ip = ip,
    };
    Py_ssize_t before = PyByteArray_GET_SIZE(unit->pieces);

    if (unit->failed || PyByteArray_Resize(unit->pieces, before + sizeof piece))
        unit->failed = true;
    else
        memcpy(PyByteArray_AS_STRING(unit->pieces) + before, &piece, sizeof piece);
}

uint8_t *begin(struct unit *unit, enum template_name name, uint64_t ip)
{
    add_piece(unit, name, ip);
    return append_template(unit, name);
}

void point(struct unit *unit, uint8_t *displacement, uint32_t offset)
{
    put32(displacement, unit->memory + offset - (displacement + 4));
}

/* mov register, [one of the header's words] */
static void load_from_header(struct unit *unit, unsigned number, uint32_t offset)
{
    APPEND(unit, 0x48, 0x8b, number << 3 | 5, 0, 0, 0, 0);
    point(unit, end_of(unit) - 4, offset);
}

void load_address(struct unit *unit, unsigned number, uint64_t ip)
{
    if (unit->header->kind == RELOCATABLE) {
        load_from_header(unit, number, UNIT_BASE);
        if (ip) {
            APPEND(unit, 0x48, 0x8d,
                   0x80 | number << 3 | number); /* lea register, [register + ip] */
            append32(unit, ip);
        }
    } else if (ip <= UINT32_MAX) {
        APPEND(unit, 0xb8 | number);
        append32(unit, ip);
    } else {
        APPEND(unit, 0x48, 0xb8 | number);
        append(unit, &ip, sizeof ip);
    }
}

/* Other threads may be running this code, so the opcode changes last. */
static void switch_on(struct unit *unit, uint8_t *link, uint32_t block)
{
    point(unit, link + 1, block);
    __atomic_store_n(link, LINKED, __ATOMIC_RELEASE);
}

uint32_t open_block(struct unit *unit)
{
    if (unit->header->kind == PRIVATE) {
        APPEND(unit, false);
        unit->block = unit->header->used;
    }
    return unit->header->used;
}

void add_link(struct unit *unit, uint8_t *link, uint64_t ip)
{
    struct entry *entry = find_or_add(unit, ip);

    append32(unit, entry ? entry->link : 0);
    if (unit->header->kind == PRIVATE)
        append32(unit, unit->block);
    if (!entry)
        return;
    entry->link = link - unit->memory;
    if (entry->block)
        switch_on(unit, link, entry->block);
}

static uint32_t *bucket_of(const struct unit *unit, uint64_t ip)
{
    return (uint32_t *)(unit->memory + UNIT_BUCKETS) + ((uint32_t)ip >> 4 & unit->header->mask);
}

uint32_t append_landing(struct unit *unit, uint64_t ip, bool block_follows)
{
    bool is_private = unit->header->kind == PRIVATE;

    unit->block = 0; /* a landing is never retired */
    unit->has_r11 = true;
    append(unit, &ip, sizeof ip);
    append32(unit, *bucket_of(unit, ip));
    uint32_t offset = unit->header->used;

    add_piece(unit, T_LANDING, ip);
    if (is_private)
        load_address(unit, 0, -ip);
    else
        load_from_header(unit, 0, UNIT_NEGATED);
    APPEND(unit, 0x65, 0x48, 0x8b, 0x0c, 0x25, SLOT_TARGET, 0, 0, 0); /* mov rcx, gs:[target] */
    APPEND(unit, 0x48, 0x8d, 0x8c, 0x01); /* lea rcx, [rcx + rax - ip] */
    append32(unit, is_private ? 0 : -ip);
    uint8_t *code = append_template(unit, T_LANDING);

    point(unit, HOLE(code, LANDING, HOME), UNIT_HOME);
    if (block_follows && !is_private) {
        unit->header->used -= LANDING_END - LANDING_LINK + 1; /* and the link's prefix */
    } else {
        point(unit, HOLE(code, LANDING, TRAP), UNIT_TRAP);
        add_link(unit, HOLE(code, LANDING, LINK), ip);
    }
    return offset;
}

void publish_landing(struct unit *unit, uint64_t ip, uint32_t offset)
{
    if (!unit->failed)
        __atomic_store_n(bucket_of(unit, ip), offset, __ATOMIC_RELEASE);
}

bool has_landing(const struct unit *unit, uint64_t ip)
{
    uint32_t offset = *bucket_of(unit, ip);

    while (offset && memcmp(unit->memory + offset + LANDING_KEY, &ip, sizeof ip))
        offset = get32(unit->memory + offset + LANDING_NEXT);
    return offset;
}

uint32_t block_at(const struct unit *unit, uint64_t ip)
{
    const struct entry *entry = find(unit, ip);

    return entry ? entry->block : 0;
}

void publish_block(struct unit *unit, uint64_t ip, uint32_t offset)
{
    struct entry *entry = find_or_add(unit, ip);

    if (!entry)
        return;
    entry->block = offset;
    for (uint32_t link = entry->link; link; link = get32(unit->memory + link + NEXT_LINK))
        switch_on(unit, unit->memory + link, offset);
}

void retire_block(struct unit *unit, uint64_t ip)
{
    struct entry *entry = find(unit, ip);

    if (!entry || !entry->block)
        return;
    unit->memory[entry->block + IS_RETIRED] = true;
    entry->block = 0;
    for (uint8_t *chain = (uint8_t *)&entry->link; get32(chain);) {
        uint8_t *link = unit->memory + get32(chain);
        uint32_t block = get32(link + BLOCK_OF_LINK);

        __atomic_store_n(link, UNLINKED, __ATOMIC_RELEASE);
        if (block &&
            unit->memory[block + IS_RETIRED]) /* or each rewrite would lengthen the chain */
            put32(chain, get32(link + NEXT_LINK));
        else
            chain = link + NEXT_LINK;
    }
}

const struct piece *piece_at(const struct unit *unit, uint32_t offset)
{
    const struct piece *pieces = (const struct piece *)PyByteArray_AS_STRING(unit->pieces);
    size_t low = 0, high = PyByteArray_GET_SIZE(unit->pieces) / sizeof *pieces;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (pieces[middle].offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? &pieces[low - 1] : NULL;
}
