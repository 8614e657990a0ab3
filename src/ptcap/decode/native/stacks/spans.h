/* Frames as stretches of their thread: those that pass a filter, as events or as rows.
 *
 * A frame's beginning is held back until it, or one above it, proves long enough.
 */
#pragma once

#include "../containers.h"

/* A stay in the kernel is a span too, with one of these in place of a function's number. */
enum { SPAN_UNWANTED = -1, SPAN_SYSTEM_CALL = -2, SPAN_INTERRUPTION = -3 };
enum { SPAN_ENTER, SPAN_LEAVE, SPAN_GAP };
enum {
    SPAN_CALLED = 1,     /* its beginning is the call */
    SPAN_SUSPENDED = 2,  /* its end is a switch to another stack */
    SPAN_UNFINISHED = 4, /* its end is that of the trace, of a segment or of the program */
    SPAN_HAS_GAP = 8,
};

typedef struct {
    uint64_t instructions, time; /* the thread's so far, and the session's nanoseconds or 0 */
    uint64_t position;           /* on the timeline */
    uint64_t waited, gaps;       /* so far */
} Moment;

/* The thread had run this many instructions when the time moved on to this. */
typedef struct {
    uint64_t instructions, time;
} Mark;

typedef struct {
    int64_t kind, subject, depth, flags; /* a gap's subject is its index in the log */
    uint64_t instructions, time, position;
    union {
        uint64_t inclusive; /* instructions, for one that leaves */
        int64_t continues; /* for one that enters: how many had, before the one it resumes; or -1 */
    };
} SpanEvent;

typedef struct {
    int64_t function, parent, depth, flags;
    int64_t start, end, start_time, end_time, waited;
    int64_t continues; /* the row in which this call was suspended, or -1 */
} SpanRow;

typedef struct {
    PyObject *number_of; /* gives a function's number, or SPAN_UNWANTED */
    PyObject *callers;   /* for each start of the stack, a list of the callers that were found */
    int as_rows, draws_callers, draws_waits, by_time, notes_marks;
    unsigned long long least, deepest, first, last; /* the filter: length, depth and window */
    unsigned long long origin;                      /* the time of position 0 */
    unsigned long long least_wait;
    struct {
        unsigned long long shift, mult, zero, cycles, mask;
    } clock;

    Moment now;
    uint64_t tsc;
    Table numbers;
    Buffer open, kept;
    Buffer marks; /* being noted, or from an earlier pass */
    size_t mark;  /* the last one that has been reached */
    size_t begun; /* of the open spans */
    uint32_t entered;
    Py_ssize_t starts;
    size_t callers_left; /* drawn, and not yet returned to */
    bool has_started, is_caller_next;
    unsigned long long too_deep;
    uint64_t too_short[1 + 3 * 14]; /* by length: from 0, 1, 2, 5, 10, 20 and so on */
} Spans;

void spans_free(Spans *spans);
void spans_move(Spans *spans, uint64_t instructions, uint64_t tsc);
/* `row` is what `spans_leave` gave when this frame was suspended, or 0. */
void spans_enter(Spans *spans, uint64_t function, bool called, uint32_t row);
uint32_t spans_leave(Spans *spans, unsigned flags);
void spans_add_caller(Spans *spans, uint64_t function);
/* The thread is back at `tsc`. In a software trace it entered the kernel at `earlier_tsc`. */
void spans_wait(Spans *spans, bool was_interrupted, uint64_t earlier_tsc, uint64_t tsc);
void spans_mark_gap(Spans *spans, size_t index);
/* The stack is empty, and will start again. */
void spans_clear(Spans *spans);
