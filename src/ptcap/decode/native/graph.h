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
#define LONGEST_BLOCK 4096

/* How often a block is stepped over before it gets a table of runs. Too many of those would miss
 * the processor's caches, which costs more than stepping does. Where each step is counted, runs
 * pay sooner, but only if one flow takes the same ones often. */
enum { HOT = 4000, WARM = 500 };

/* Up to six branch outcomes, oldest first, below a stop bit: the payload of a short TNT. */
typedef unsigned Bits;
enum { NO_BITS = 1, MOST_BITS = 6, RUNS = 2 << MOST_BITS };

typedef struct Block Block;

/* Where some bits lead from a block, as far as they stay within one scope. A run ends with
 * a conditional branch, so each uses up at least one bit. */
typedef struct {
    Block *end; /* NULL until it is needed */
    uint32_t instructions;
    Bits rest;
} Run;

/* Code that lies in one function and in the same inlined calls, from where it was first asked for.
 * Only a block at its start can be an entry. */
typedef struct {
    uint64_t start, end, function, scope;
    unsigned flags;
    bool has_scopes;
    Scope scopes[];
} Stretch;

typedef struct {
    PyObject_HEAD
    PyObject *code;  /* bytes */
    uint64_t origin; /* its offset in the image */
    uint64_t size;
    uint32_t salt;     /* of the image, for edge_hash.h */
    bool is_uncovered; /* its edges are left out of bitmaps */
    Table blocks;
    Buffer stretches;  /* pointers, by their start */
    Buffer chunks;     /* pointers to the memory of blocks and stretches */
    char *spare, *end; /* of the last chunk */
    Py_ssize_t bytes_held;
} Graph;

/* What the hot loop reads comes first. */
struct Block {
    Run *runs;      /* by Bits, once the block is hot */
    Block *next[2]; /* by whether the branch is taken */
    uint16_t size, count;
    uint8_t ending, flags, word_bits;
    uint8_t stays; /* a bit for each of `next` that is known to lie in the same scope */
    uint32_t heat;
    uint32_t row; /* where it was last counted, in bytes: see counts.h */
    uint64_t function, offset;
    uint64_t scope;      /* the innermost copy that it lies in, or its function */
    const Scope *scopes; /* outermost first, up to one without a function. NULL unless asked for. */
    Graph *graph;
    uint64_t target; /* of a direct branch, as an offset that may lie outside the graph */
    uint8_t lengths[];
};

extern PyTypeObject GraphType;
/* Stands in for a block once a Python exception is set. */
extern Block no_block;

Block *graph_block(Graph *graph, uint64_t offset, unsigned word_bits);
Block *block_link(Block *block, bool taken);
/* Work out where `bits` lead from a hot block. */
void block_add_run(Block *block, Bits bits);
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
