/* What the flow leaves for Python: a log of records, and the bulk data of each mode. */
#pragma once

#include "counts.h"
#include "stacks/summary.h"
#include "steps.h"

/* Every mode logs gaps. */
#define MODES(X)                                                             \
    X(ADDRESSES) /* bulk: the address of each instruction */                 \
    X(BLOCKS)    /* log: each block */                                       \
    X(STEPS)     /* bulk: each block, as in steps.h */                       \
    X(COVERAGE)  /* counts, taken at the end */                              \
    X(PTWRITES)  /* log: each value */                                       \
    X(CALLS)     /* log: each transfer */                                    \
    X(TOTALS)    /* log: irregular transfers. bulk: summaries of the rest */ \
    X(TREE)      /* the same, with call paths in the summaries */

#define X(name) MODE_##name,
typedef enum { MODES(X) } Mode;
#undef X

typedef struct {
    Mode mode;
    Buffer log, bulk;
    uint64_t instructions;

    Stack stack;       /* the frames that were pushed since the last record */
    Record suspension; /* held back, since most are followed by a RESUME at the same place */

    Counts counts;
} Output;

void output_init(Output *output, Mode mode);
void output_free(Output *output);
void output_log(Output *output, Record record);
void output_instructions(Output *output, Block *block, uint64_t address, unsigned count,
                         uint64_t time);
/* Log a record that needs the whole stack, after all that came before it. */
void output_irregular(Output *output, const Record *record);
/* (log, bulk, instructions) */
PyObject *output_take(Output *output, uint64_t time);

static inline bool output_is_full(const Output *output)
{
    return output->log.size + output->bulk.size > 1 << 18;
}

static inline bool follows_stack(const Output *output)
{
    return output->mode >= MODE_CALLS;
}

/* A record about the stack, which is logged unless it can be summed up. */
static ALWAYS_INLINE void output_transfer(Output *output, const Record *record)
{
    if (output->mode > MODE_CALLS && record->kind != RECORD_RESUME) {
        stack_advance(&output->stack, output->instructions, record->time);
        if (follow_regular(&output->stack, record))
            return;
    }
    output_irregular(output, record);
}
