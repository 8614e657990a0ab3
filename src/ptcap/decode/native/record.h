/* One thing that the flow met. records.py has the same, for Python. */
#pragma once

#include <stdint.h>

/* Each kind has `instructions` and `time`, and the fields that its comment names. */
/* clang-format off */
#define RECORD_KINDS(X)                                                                            \
    /* Transfers: the `address` reached, with its `function` and its block's `flags`. */           \
    X(CALL)          /* and `return_address` */                                                    \
    X(JUMP)          /* a direct one, into another function */                                     \
    X(INDIRECT_JUMP) /* into another function, or to wherever a POINTER comes before it */         \
    X(RETURN)                                                                                      \
    X(TRAP)          /* an interrupt or a far call whose handler is traced; `return_address` */    \
    X(UNTRAP)        /* a far return */                                                            \
    X(RESUME)        /* tracing is on again; `earlier_time` is that before the last TSC */         \
                                                                                                   \
    X(SUSPEND) /* tracing stops, to go on at `address`; `word_bits` if it was interrupted */       \
    X(EXIT)    /* the function returned or jumped to code that is not traced */                    \
    X(GAP)     /* `cause`, `offset` in the piece, and the last known `address` */                  \
    X(BLOCK)   /* `shape`, `address`, `graph`, `graph_offset` */                                   \
    X(PTWRITE) /* `size`, `value`, and its own `address` */                                        \
    X(INLINED) /* `copy` of `function` runs at `level`, with `flags`. Function 0 ends the list. */ \
    X(POINTER) /* the next transfer is at `offset` in the stream and leaves the stack `pointer` */ \
    X(SLOT)    /* the next call outwards has the low bits of `return_address` at `pointer` */      \
    X(SUMMARY) /* regular calls and returns, summed up at `bulk_offset`: see summary.h */

#define GAP_CAUSES(X) \
    X(OVERFLOW) X(MISSING_CODE) X(BAD_INSTRUCTION) X(BAD_PACKET) X(MISMATCH) X(UNKNOWN_RETURN)
/* clang-format on */

#define X(name) RECORD_##name,
typedef enum { RECORD_NONE, RECORD_KINDS(X) } RecordKind;
#undef X
#define X(name) GAP_##name,
typedef enum { GAP_NONE, GAP_CAUSES(X) } GapCause;
#undef X

typedef struct {
    uint32_t kind;
    union {
        uint32_t flags, word_bits, cause, size, pointer;
        uint32_t shape; /* instructions | word bits << 16 */
    };
    union {
        uint64_t address, copy, bulk_offset;
    };
    union {
        uint64_t function, offset, graph, value;
    };
    union {
        uint64_t return_address, earlier_time, graph_offset, level;
    };
    uint64_t instructions; /* that ran before it, since the output was last taken */
    uint64_t time;
} Record;
