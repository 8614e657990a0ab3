/* Appends templates to a code cache, and keeps its links and its list of pieces. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#include "../../output/native/encoder.h"

/* In the order of templates.ALL. The three of BORROW and GIVE_BACK follow enum spare. */
enum template_name {
    COPY,
    START,
    EXIT,
    FETCH,
    DISPATCH,
    LANDING,
    MISS,
    ENTER_KERNEL,
    LEAVE_KERNEL,
    CHECK,
    CHECKED,
    BORROW,
    GIVE_BACK = BORROW + 3,
    COMPARE_1 = GIVE_BACK + 3,
    TEMPLATES = COMPARE_1 + 4,
};

/* Each hole is an offset in the code, or 0 where the template has none. */
struct template
{
    uint8_t code[256];
    int size;
    int path, link, address, negated, jump, cache, origin, second_origin;
};

/* What recovery.py needs to know of the code from `offset` to the next piece. */
struct piece {
    uint32_t offset;
    uint8_t template;
    uint8_t branches;    /* conditional branches of the block that come before it */
    uint16_t into_block; /* ip, less the block's first address */
    uint64_t ip, born;
};

struct layout {
    struct template templates[TEMPLATES];
    uint32_t trap, table;
};

extern struct layout layout;

/*
 * The objects are those of a CodeCache. Once Python has run out of memory, `failed` is set, and
 * nothing more is linked.
 */
struct assembler {
    uint8_t *memory;
    uint32_t used, size;
    PyObject *blocks, *links, *landings, *pieces, *paths;
    uint32_t first_path;  /* the id of the first in `paths` */
    uint64_t start, born; /* of the block being made */
    unsigned branches;
    bool failed;
};

static inline void put32(uint8_t *at, uint32_t value)
{
    memcpy(at, &value, sizeof value);
}

static inline void put64(uint8_t *at, uint64_t value)
{
    memcpy(at, &value, sizeof value);
}

void append(struct assembler *a, const void *code, size_t size);
#define APPEND(a, ...) \
    append(a, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))

/* Appends a template as a new piece, and returns its code, for the caller to fill the holes. */
uint8_t *begin(struct assembler *a, enum template_name name, uint64_t ip);
uint8_t *append_template(struct assembler *a, enum template_name name);

uint32_t add_path(struct assembler *a, struct path path);
void set_jump(struct assembler *a, uint8_t *displacement, uint32_t destination);
void add_link(struct assembler *a, uint8_t *link, uint64_t ip);
void add_landing(struct assembler *a, uint64_t ip);

bool is_translated(struct assembler *a, uint64_t ip);

/* Makes the finished block at `offset` reachable. */
void publish_block(struct assembler *a, uint32_t offset);
