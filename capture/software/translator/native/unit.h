/*
 * A unit holds the translations of one stretch of code. This appends to one, and keeps its links,
 * its landings and its list of pieces. Its addresses count from its base.
 */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#include "../../output/native/log.h"
#include "layout.h"
#include "templates.h"

enum unit_kind {
    RELOCATABLE, /* shared, and its base differs from one process to the next */
    FIXED,       /* shared, with a base of 0, and within the lowest 2 GiB */
    PRIVATE,     /* any code of one process, with a base of 0. Its blocks can be retired. */
};

/* The start of a unit's memory. */
struct header {
    uint64_t of_process[UNIT_MASK / 8];
    uint32_t mask;
    uint32_t kind;
    uint64_t start, size; /* of the code that links may lead to */
    uint32_t used;        /* bytes of the memory */
    uint32_t entries;     /* in the table of blocks */
    uint32_t stubs;       /* in a counting unit, the offset of the lowest */
};

/* What is known of an address. The table is a power of two of these, found by linear probing. */
struct entry {
    uint64_t key;   /* the address plus 1, or 0 in a free place */
    uint32_t block; /* its translation, or 0 */
    uint32_t link;  /* the newest link to it */
};

/* What the code from `offset` to the next piece stands for. */
struct piece {
    uint32_t offset;
    uint8_t template : 7;
    uint8_t has_r11 : 1;    /* whether that is the translator's, and the program's is in its slot */
    uint8_t outcomes : 4;   /* since the block's start, as in the log's word */
    uint8_t of_a_round : 4; /* the same, for each of the rounds */
    uint16_t rounds : 3;    /* of a loop, that come before those outcomes and are not logged */
    uint16_t into_block : 13; /* in a private unit: ip, less the block's first address */
    uint64_t ip;
};

/* Once Python has run out of memory, `failed` is set, and nothing more is linked. */
struct unit {
    uint8_t *memory;
    struct header *header;
    size_t capacity;
    PyObject *blocks, *pieces; /* bytearrays of entries and of pieces */
    bool failed;

    uint32_t block;    /* the offset of the private block being made, or 0 */
    uint64_t start;    /* of the block being made, */
    unsigned branches; /* and its path so far */
    bool taken;
    unsigned rounds, of_a_round; /* these three as in a piece */
    bool has_r11;
};

static inline void put32(uint8_t *at, uint32_t value)
{
    memcpy(at, &value, sizeof value);
}

static inline void put64(uint8_t *at, uint64_t value)
{
    memcpy(at, &value, sizeof value);
}

static inline bool fits_32(uint64_t value)
{
    return (uint64_t)(int32_t)value == value;
}

static inline uint8_t *end_of(const struct unit *unit)
{
    return unit->memory + unit->header->used;
}

static inline bool unit_covers(const struct unit *unit, uint64_t ip)
{
    return ip - unit->header->start < unit->header->size;
}

void append(struct unit *unit, const void *code, size_t size);
void append32(struct unit *unit, uint32_t value);
#define APPEND(unit, ...) \
    append(unit, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))

/* Both return the copy, for the caller to fill its holes. `begin` makes it a new piece. */
uint8_t *append_template(struct unit *unit, enum template_name name);
uint8_t *begin(struct unit *unit, enum template_name name, uint64_t ip);

/* Fills a displacement that ends its instruction, so that it names an offset in the unit. */
void point(struct unit *unit, uint8_t *displacement, uint32_t offset);

/* Appends code that puts an address in one of the first eight registers. */
void load_address(struct unit *unit, unsigned number, uint64_t ip);

/* Appends what comes before a block, and returns its offset. */
uint32_t open_block(struct unit *unit);

/* `link` is in the template that has just been appended. */
void add_link(struct unit *unit, uint8_t *link, uint64_t ip);

/* Lets indirect branches reach `ip`. With `block_follows`, its block must be appended next. */
uint32_t append_landing(struct unit *unit, uint64_t ip, bool block_follows);
void publish_landing(struct unit *unit, uint64_t ip, uint32_t offset);
bool has_landing(const struct unit *unit, uint64_t ip);

/* NULL once the unit has failed. It lasts until the next is added. */
struct entry *find_or_add(struct unit *unit, uint64_t ip);

/* The offset of the translation of `ip`, or 0. */
uint32_t block_at(const struct unit *unit, uint64_t ip);
void publish_block(struct unit *unit, uint64_t ip, uint32_t offset);

/* Lets no thread enter a block again. Those inside it leave as usual. */
void retire_block(struct unit *unit, uint64_t ip);

const struct piece *piece_at(const struct unit *unit, uint32_t offset);
