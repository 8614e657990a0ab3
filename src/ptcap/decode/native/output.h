/* What the flow leaves for Python: a log of records, and the bulk data of each mode. */
#pragma once

#include "graph.h"
#include "tree.h"

#define MODES(X)                                                                 \
    X(ADDRESSES) /* bulk: the address of each instruction */                     \
    X(BLOCKS)    /* log: each block */                                           \
    X(CALLS)     /* log: each transfer */                                        \
    X(PROFILE)   /* bulk: nodes. log: the transfers that need the whole stack */ \
    X(COVERAGE)  /* counts, taken at the end */                                  \
    X(PTWRITES)  /* log: each value */

/* Every mode logs gaps. */
#define RECORD_KINDS(X)                                                                      \
    /*             address    subject     other              detail      */                  \
    X(CALL)    /* target     function    return address     block flags */                   \
    X(RETURN)  /* the same for each transfer, down to RESUME */                              \
    X(JUMP)    /* into another function */                                                   \
    X(UNWIND)  /* likewise, but indirectly and into its middle */                            \
    X(TRAP)    /* an interrupt or a far call, whose handler is traced */                     \
    X(UNTRAP)  /* a far return */                                                            \
    X(RESUME)  /* tracing is on again; `other` is the time before the last TSC */            \
    X(SUSPEND) /* where to resume                           word bits if interrupted */      \
    X(EXIT)    /* the function returned or jumped to code that is not traced */              \
    X(GAP)     /* last known  offset in the trace           cause       */                   \
    X(BLOCK)   /* start       graph      offset in it       count | word bits << 16 */       \
    X(PTWRITE) /* its own     value                         bytes       */                   \
    X(GRAFT)   /*             first node last node + 1: a subtree of the top frame's node */ \
    X(UNSEAT)  /* the top frame leaves, and the next FRAME takes its place */                \
    X(FRAME)   /*             function   return address: a call that is still open */

#define GAP_CAUSES(X) \
    X(OVERFLOW) X(MISSING_CODE) X(BAD_INSTRUCTION) X(BAD_PACKET) X(MISMATCH) X(UNKNOWN_RETURN)

#define X(name) MODE_##name,
typedef enum { MODES(X) } Mode;
#undef X
#define X(name) RECORD_##name,
typedef enum { RECORD_NONE, RECORD_KINDS(X) } RecordKind;
#undef X
#define X(name) GAP_##name,
typedef enum { GAP_NONE, GAP_CAUSES(X) } GapCause;
#undef X

typedef struct {
    uint32_t kind, detail;
    uint64_t address, subject, other;
    uint64_t instructions; /* that ran before it, since the output was last taken */
    uint64_t time;
} Record;

typedef struct {
    Mode mode;
    Buffer log, addresses;
    uint64_t instructions;

    /* The frames pushed since the last record, and their part of the call tree. */
    Tree tree;
    Buffer frames;
    uint64_t root, node;
    uint64_t charged_instructions, charged_time; /* what the nodes account for */
    uint64_t function;
    Record suspension; /* held back, since most are followed by a RESUME at the same place */

    Table ranges, edges, runs;
} Output;

void output_init(Output *output, Mode mode);
void output_free(Output *output);
bool output_is_full(const Output *output);
void output_log(Output *output, Record record);
void output_instructions(Output *output, Block *block, uint64_t address, unsigned count,
                         uint64_t time);
/* (log, bulk, instructions) */
PyObject *output_take(Output *output, uint64_t time);

/* stack.c */
void stack_transfer(Output *output, const Record *transfer);
void stack_flush(Output *output, uint64_t time);

/* coverage.c: (ranges, edges) */
PyObject *coverage_take(Output *output);

static inline void count_range(Output *output, Block *block, unsigned count, uint64_t times)
{
    *table_at(&output->ranges, (uintptr_t)block, count) += times;
}

static inline void count_edge(Output *output, Block *source, Block *target, bool taken,
                              uint64_t times)
{
    if (source->ending >= ENDS_JUMP && source->ending <= ENDS_INDIRECT_CALL)
        *table_at(&output->edges, (uintptr_t)source, (uintptr_t)target | taken) += times;
}
