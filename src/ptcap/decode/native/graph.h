/* The blocks of one region of code, each disassembled once and linked to its successors.
 *
 * A graph holds offsets and no addresses, so it serves wherever its code is mapped, in any
 * session. Blocks are only ever added, and live as long as their graph.
 */
#pragma once

#include "containers.h"

/* How a block ends. Those up to CALL go on without a word from the trace. */
/* clang-format off */
#define ENDINGS(X)                                                                               \
    X(FALL) X(PTWRITE) X(MOV_CR3) X(JUMP) X(CALL)                                                \
    X(CONDITIONAL) X(RETURN) X(INDIRECT_JUMP) X(INDIRECT_CALL)                                   \
    X(FAR_JUMP) X(FAR_CALL) X(FAR_RETURN) X(VM_ENTRY)                                            \
    X(MISSING) X(INVALID) X(STRADDLING) /* these have no instructions */
/* clang-format on */

typedef enum {
#define X(name) ENDS_##name,
    ENDINGS(X)
#undef X
} Ending;

enum {
    BLOCK_ENTRY = 1,     /* the first of its function */
    BLOCK_VAGUE = 2,     /* in code whose functions are unknown */
    BLOCK_NOWHERE = 4,   /* at an address that nothing maps */
    BLOCK_STUB = 8,      /* in a function that only passes a call on, as those of a PLT */
    BLOCK_BINDER = 16,   /* in a stub that passes it to another: the loader's lazy binding */
    BLOCK_SAVES = 32,    /* in setjmp or its like */
    BLOCK_SWITCHES = 64, /* in a function that is known to switch stacks */
    BLOCK_OPENS = 128,   /* the first of an inlined call */
};

/* An inlined call that a block lies in. */
typedef struct {
    uint64_t function;
    uint64_t copy; /* tells this place where it was inlined from all others, and is not 0 */
    uint64_t is_entry;
} Scope;

#define MOST_SCOPES 250

/* Up to six branch outcomes, oldest first, below a stop bit: the payload of a short TNT. */
typedef unsigned Bits;
enum { NO_BITS = 1, MOST_BITS = 6 };

typedef struct Block Block;

/* Where some bits lead from a block, as far as they stay within one scope. A run ends with
 * a conditional branch, so each uses up at least one bit. */
typedef struct {
    Block *end; /* NULL until it is needed */
    uint32_t instructions;
    Bits rest;
} Run;

typedef struct {
    PyObject_HEAD
    Table blocks;
    uint64_t size;
    Py_ssize_t bytes_held;
} Graph;

struct Block {
    Run *runs;      /* by Bits, once the block is hot */
    Block *next[2]; /* by whether the branch is taken */
    Graph *graph;
    uint64_t function, offset;
    uint64_t scope;  /* the innermost copy that it lies in, or its function */
    Scope *scopes;   /* outermost first, up to one without a function. NULL unless asked for. */
    uint64_t target; /* of a direct branch, as an offset that may lie outside the graph */
    uint16_t size, count;
    uint8_t ending, flags, word_bits, heat;
    uint8_t lengths[];
};

extern PyTypeObject GraphType;
/* Stands in for a block once a Python exception is set. */
extern Block no_block;

Block *graph_block(Graph *graph, uint64_t offset, unsigned word_bits);
Block *block_link(Block *block, bool taken);
void block_warm(Block *block, Bits bits);
/* Follow `bits` for one block, if that stays within the scope. */
Block *run_step(Block *block, Bits *bits);

static inline bool is_taken(Bits *bits)
{
    unsigned oldest = 1u << (30 - __builtin_clz(*bits));
    bool taken = *bits & oldest;
    *bits = (*bits & (oldest - 1)) | oldest;
    return taken;
}

/* The block that a direct branch or a fall-through leads to, or NULL if this graph lacks it. */
static inline Block *block_next(Block *block, bool taken)
{
    return block->next[taken] ? block->next[taken] : block_link(block, taken);
}

/* The size in bytes of the block's first `count` instructions. */
static inline unsigned block_prefix(const Block *block, unsigned count)
{
    unsigned size = 0;
    while (count--)
        size += block->lengths[count];
    return size;
}
