/* A thread's call stack. Every view of a trace's calls is made by this one engine.
 *
 * regular.h has the rules that need only the top of the stack. Each piece of trace applies those
 * on its own, to the frames that it pushed itself, and logs all else (summary.h). irregular.c
 * then takes the logs in order. So the result does not depend on where the trace was cut.
 *
 * A call is one frame, with a frame above it for each tail call and each inlined call:
 *
 *     kind     CALLED  INLINED  TAIL  INLINED  INLINED  CALLED
 *     above       0       1      2       3        4        0
 *     level       0       1      0       1        2        0
 */
#pragma once

#include "../graph.h"
#include "../record.h"
#include "spans.h"
#include "tally.h"

/* How a frame came to be. */
#define FRAME_KINDS(X)                                                                \
    X(BOTTOM)   /* it stands for whatever lies below the first frame */               \
    X(CALLED)   /* by a call instruction, or as the first of a new stack */           \
    X(ASSUMED)  /* it was found running */                                            \
    X(HANDLER)  /* of a signal, or a callback from code that the filter leaves out */ \
    X(RESTORER) /* the stub that a handler returns to, which calls sigreturn */       \
    X(TRAPPED)  /* by an interrupt or a far call */                                   \
    X(TAIL)     /* by a jump */                                                       \
    X(INLINED)

#define X(name) FRAME_##name,
typedef enum { FRAME_KINDS(X) } FrameKind;
#undef X

/* A frame has these flags, and those of the block at which it began. */
enum {
    FRAME_LOOPS = 1 << 8,   /* tail calls have come back to it */
    FRAME_GUESSED = 1 << 9, /* this frame, or those above it, may be wrong */
};

typedef struct {
    uint64_t function;
    uint64_t owner; /* the function whose machine code it is in */
    union {
        uint64_t return_address; /* or the end of the jump that was a tail call; 0 if unknown */
        uint64_t copy;           /* of an inlined function */
    };
    uint64_t landing;     /* where its last call of setjmp returned */
    uint64_t began;       /* the number of its first instruction, from 1, which tells calls apart */
    uint32_t slot;        /* the stack pointer at its entry, or 0 */
    uint32_t total, node; /* in the tally */
    uint32_t row;         /* among the spans, while it is suspended */
    uint16_t above, flags;
    uint8_t kind, level;
} Frame;

typedef struct Parking Parking;

typedef enum { THREAD_RUNNING, THREAD_SUSPENDED, THREAD_INTERRUPTED, THREAD_LOST } RunState;

/* At a stack that it does not know, a thread of a survey may wait for another to park it. */
typedef enum { WAIT_FOR_NOTHING, WAIT_FOR_ITS_LIKE, WAIT_FOR_ITS_ADDRESS } Patience;

typedef struct {
    Frame *frames, *top, *limit;
    Tally tally;
    uint64_t instructions, tsc; /* that the tally accounts for */
    bool has_inlined;           /* since the last summary */

    /* The rest is for a whole stack alone. */
    Spans *spans;   /* or NULL */
    Tally *sum;     /* takes the tally whenever the stack is cleared, or NULL */
    PyObject *host; /* see _StackHost, in _native.pyi */
    size_t deepest;
    RunState state;
    unsigned word_bits;
    uint64_t expected;  /* where the thread was when tracing last stopped */
    unsigned ending;    /* the span flags of the frames that leave now */
    bool has_switched;  /* since it was cleared */
    int first_was_call; /* whether the first frame since then was called, or -1 */
    unsigned long long guesses;
    PyObject *callers; /* NULL, or a list that hears where the outermost frames return to */

    Parking *parking;
    int has_pointers;
    struct {
        bool is_known;
        bool has_parked; /* a copy of the stack that it is about to leave */
        uint32_t value;
        uint64_t offset; /* in the stream */
        size_t depth;    /* below which the next SLOT goes */
    } pointer;           /* for the next transfer */
    PyObject *handovers; /* by offset, the frames that it resumes from other threads */
    int is_surveying;    /* it shares `parking` with those threads, and notes `handovers` */
    Patience patience;
} Stack;

/* stack.c */
void stack_init(Stack *stack, bool has_tree);
void stack_free(Stack *stack);
bool stack_grow(Stack *stack);
void stack_clear(Stack *stack);
/* Push frames that were taken from a stack, as they were. */
void stack_restore(Stack *stack, const Frame *frames, size_t count);

static inline Frame *top(const Stack *stack)
{
    return stack->top;
}

/* The frame whose machine code `frame` runs in. */
static inline Frame *running(const Frame *frame)
{
    return (Frame *)frame - frame->level;
}

/* The frame of the call that `frame` is part of. */
static inline Frame *call_of(const Frame *frame)
{
    return (Frame *)frame - frame->above;
}

static inline bool is_empty(const Stack *stack)
{
    return stack->top == stack->frames;
}

/* The top frame ran until now. */
static ALWAYS_INLINE void stack_advance(Stack *stack, uint64_t instructions, uint64_t tsc)
{
    Cost cost = {instructions - stack->instructions, 0};

    stack->instructions = instructions;
    if (tsc > stack->tsc) {
        cost.time = stack->tsc && stack->state != THREAD_LOST ? tsc - stack->tsc : 0;
        stack->tsc = tsc;
    }
    add_cost(&stack->tally.spent, cost);
    add_cost(&total_at(&stack->tally, top(stack)->total)->own, cost);
    if (stack->tally.nodes.size)
        add_cost(&node_at(&stack->tally, top(stack)->node)->own, cost);
}

/* `frame` needs its function, kind and flags, and any return address, slot, landing and row.
 * Unless it says when it began, that is now. */
static ALWAYS_INLINE void push(Stack *stack, Frame frame, bool called)
{
    if (stack->top == stack->limit && !stack_grow(stack))
        return;
    Tally *tally = &stack->tally;
    const Frame *below = stack->top;
    uint32_t index = tally_total(tally, frame.function), node = 0;
    Total *total = total_at(tally, index);

    total->calls += called;
    if (!total->open++)
        add_cost(&total->inclusive, (Cost){-tally->spent.instructions, -tally->spent.time});
    if (tally->nodes.size) {
        node = tally_child(tally, below->node, frame.function);
        node_at(tally, node)->calls += called;
    }
    if (stack->spans)
        spans_enter(stack->spans, frame.function, called, frame.row);
    bool is_inlined = frame.kind == FRAME_INLINED;
    *++stack->top = (Frame){
        .function = frame.function,
        .owner = is_inlined ? below->owner : frame.function,
        .return_address = frame.return_address,
        .landing = frame.landing,
        .began = frame.began ? frame.began : stack->instructions + 1,
        .slot = frame.slot,
        .total = index,
        .node = node,
        .above = frame.kind >= FRAME_TAIL ? below->above + 1 : 0,
        .flags = frame.flags,
        .kind = frame.kind,
        .level = is_inlined ? below->level + 1 : 0,
    };
}

/* Leave `last` on top. The frames above it stay readable until the next push. */
static ALWAYS_INLINE void pop_to(Stack *stack, const Frame *last)
{
    for (; stack->top > last; stack->top--) {
        Total *total = total_at(&stack->tally, top(stack)->total);
        if (!--total->open)
            add_cost(&total->inclusive, stack->tally.spent);
        if (stack->spans)
            top(stack)->row = spans_leave(stack->spans, stack->ending);
    }
}

/* Take away `frame` and all above it, unless it is the bottom. Returns it. */
static inline Frame pop_from(Stack *stack, const Frame *frame)
{
    pop_to(stack, frame->kind == FRAME_BOTTOM ? frame : frame - 1);
    return *frame;
}
