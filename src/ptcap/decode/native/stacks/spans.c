#include "spans.h"

typedef struct {
    int64_t subject;
    int64_t row, continues; /* `row` is that of the nearest wanted span, once it has begun */
    uint64_t flags;
    uint64_t instructions, time, position, waited, gaps;
} Span;

void spans_free(Spans *spans)
{
    Py_XDECREF(spans->number_of);
    Py_XDECREF(spans->callers);
    table_free(&spans->numbers);
    buffer_free(&spans->open);
    buffer_free(&spans->kept);
    buffer_free(&spans->marks);
}

static uint64_t nanoseconds(const Spans *spans, uint64_t tsc)
{
    if (!tsc || !spans->clock.mult)
        return 0;
    if (spans->clock.mask)
        tsc = spans->clock.cycles + ((tsc - spans->clock.cycles) & spans->clock.mask);
    return spans->clock.zero + ((unsigned __int128)tsc * spans->clock.mult >> spans->clock.shift);
}

static uint64_t distance(uint64_t from, uint64_t to)
{
    return to > from ? to - from : 0;
}

/* The time, if the instructions between two marks all took equally long. */
static uint64_t spread_time(Spans *spans)
{
    const Mark *marks = ITEMS(&spans->marks, Mark);
    size_t count = spans->notes_marks ? 0 : LENGTH(&spans->marks, Mark);

    if (!count)
        return spans->now.time;
    while (spans->mark + 1 < count && marks[spans->mark + 1].time <= spans->now.time)
        spans->mark++;
    Mark last = marks[spans->mark], next = marks[Py_MIN(spans->mark + 1, count - 1)];
    uint64_t all = distance(last.instructions, next.instructions);
    unsigned __int128 done = Py_MIN(distance(last.instructions, spans->now.instructions), all);
    return last.time + (all ? done * distance(last.time, next.time) / all : 0);
}

void spans_move(Spans *spans, uint64_t instructions, uint64_t tsc)
{
    Moment *now = &spans->now;

    if (tsc > spans->tsc) {
        spans->tsc = tsc;
        now->time = Py_MAX(now->time, nanoseconds(spans, tsc));
        if (spans->notes_marks)
            APPEND(&spans->marks, Mark, instructions, now->time);
    }
    now->instructions = instructions;
    now->position = spans->by_time ? distance(spans->origin, spread_time(spans))
                                   : instructions + (spans->draws_waits ? now->waited : 0);
}

static int64_t ask_number(Spans *spans, uint64_t function)
{
    PyObject *answer =
        PyErr_Occurred() ? NULL : PyObject_CallFunction(spans->number_of, "K", function);
    int64_t number = answer ? PyLong_AsLongLong(answer) : SPAN_UNWANTED;
    Py_XDECREF(answer);
    *table_at(&spans->numbers, function | !function, 0) = number + 2;
    return number;
}

static inline int64_t number_of(Spans *spans, uint64_t function)
{
    uint64_t known = *table_at(&spans->numbers, function | !function, 0);

    return known ? (int64_t)known - 2 : ask_number(spans, function);
}

static ALWAYS_INLINE void begin(Spans *spans, size_t depth)
{
    Span *span = ITEMS(&spans->open, Span) + depth;
    int64_t parent = span->row = depth ? span[-1].row : -1;

    if (span->subject == SPAN_UNWANTED)
        return;
    if (spans->as_rows) {
        span->row = LENGTH(&spans->kept, SpanRow);
        APPEND(&spans->kept, SpanRow, span->subject, parent, depth, span->flags,
               .start = span->instructions, .start_time = span->time, .continues = span->continues);
    } else {
        span->row = spans->entered++;
        APPEND(&spans->kept, SpanEvent, SPAN_ENTER, span->subject, depth, span->flags,
               span->instructions, span->time, Py_MAX(span->position, spans->first),
               .continues = span->continues);
    }
}

static ALWAYS_INLINE void end(Spans *spans, const Span *span, size_t depth, unsigned flags)
{
    const Moment *now = &spans->now;

    if (!spans->as_rows) {
        APPEND(&spans->kept, SpanEvent, SPAN_LEAVE, span->subject, depth, flags, now->instructions,
               now->time, Py_MIN(now->position, spans->last),
               .inclusive = now->instructions - span->instructions);
    } else if ((size_t)span->row < LENGTH(&spans->kept, SpanRow)) {
        SpanRow *row = ITEMS(&spans->kept, SpanRow) + span->row;
        row->flags |= flags | (now->gaps > span->gaps ? SPAN_HAS_GAP : 0);
        row->end = now->instructions;
        row->end_time = now->time;
        row->waited = now->waited - span->waited;
    }
}

static ALWAYS_INLINE void open_span(Spans *spans, int64_t subject, bool called, uint32_t row,
                                    Moment at)
{
    size_t depth = LENGTH(&spans->open, Span);

    APPEND(&spans->open, Span, subject, -1, row - 1ll, called, at.instructions, at.time,
           at.position, at.waited, at.gaps);
    bool takes_all = !spans->least && !spans->first && spans->last == UINT64_MAX;
    if (takes_all && depth < spans->deepest && depth < LENGTH(&spans->open, Span))
        begin(spans, spans->begun++);
}

/* The callers that were found since the stack last started, innermost first. */
static PyObject *callers_of(Spans *spans)
{
    while (PyList_GET_SIZE(spans->callers) <= spans->starts && !PyErr_Occurred()) {
        PyObject *none = PyList_New(0);
        if (none)
            PyList_Append(spans->callers, none);
        Py_XDECREF(none);
    }
    return PyErr_Occurred() ? NULL : PyList_GET_ITEM(spans->callers, spans->starts);
}

static uint64_t caller_at(PyObject *callers, size_t index)
{
    PyObject *caller = PyList_GetItem(callers, index);
    return caller ? PyLong_AsUnsignedLongLong(caller) : 0;
}

void spans_enter(Spans *spans, uint64_t function, bool called, uint32_t row)
{
    PyObject *callers;

    if (!spans->has_started && spans->draws_callers && (callers = callers_of(spans))) {
        Py_ssize_t count = PyList_Size(callers);
        spans->callers_left = Py_MAX(count, 0);
        for (size_t index = spans->callers_left; index--;)
            open_span(spans, number_of(spans, caller_at(callers, index)), false, 0, spans->now);
    }
    spans->has_started = true;
    if (!spans->is_caller_next)
        open_span(spans, number_of(spans, function), called, row, spans->now);
    spans->is_caller_next = false;
}

void spans_add_caller(Spans *spans, uint64_t function)
{
    PyObject *callers, *caller;

    if (spans->callers_left) {
        spans->callers_left--;
        spans->is_caller_next = true;
    } else if (!spans->draws_callers && (callers = callers_of(spans)) &&
               (caller = PyLong_FromUnsignedLongLong(function))) {
        PyList_Append(callers, caller);
        Py_DECREF(caller);
    }
}

static void count_too_short(Spans *spans, uint64_t length)
{
    size_t class = 0;

    for (; length >= 10 && class + 6 < Py_ARRAY_LENGTH(spans->too_short); length /= 10)
        class += 3;
    spans->too_short[class + (length >= 1) + (length >= 2) + (length >= 5)]++;
}

uint32_t spans_leave(Spans *spans, unsigned flags)
{
    size_t count = LENGTH(&spans->open, Span);

    if (!count)
        return 0;
    const Span *span = ITEMS(&spans->open, Span) + count - 1;
    uint64_t length = distance(span->position, spans->now.position);
    bool is_inside = spans->now.position >= spans->first && span->position <= spans->last;
    bool is_wanted = is_inside && span->subject != SPAN_UNWANTED;
    uint32_t row = 0;

    if (count <= spans->begun || (is_wanted && length >= spans->least && count <= spans->deepest)) {
        while (spans->begun < count)
            begin(spans, spans->begun++);
        spans->begun--;
        if (span->subject != SPAN_UNWANTED) {
            end(spans, span, count - 1, flags);
            row = span->row + 1;
        }
    } else if (is_wanted && span->subject >= 0 && length >= spans->least) {
        spans->too_deep++;
    } else if (is_wanted && span->subject >= 0) {
        count_too_short(spans, length);
    }
    spans->open.size -= sizeof(Span);
    return row;
}

void spans_wait(Spans *spans, bool was_interrupted, uint64_t earlier_tsc, uint64_t tsc)
{
    if (spans->notes_marks || spans->marks.size)
        spans_move(spans, spans->now.instructions, earlier_tsc);
    Moment began = spans->now;
    uint64_t since = spans->by_time ? began.time : nanoseconds(spans, earlier_tsc);
    uint64_t wait = since ? distance(since, nanoseconds(spans, tsc)) : 0;

    if (!was_interrupted && wait >= spans->least_wait)
        spans->now.waited += wait;
    spans_move(spans, began.instructions, tsc);
    if (spans->draws_waits && spans->now.position > began.position) {
        open_span(spans, was_interrupted ? SPAN_INTERRUPTION : SPAN_SYSTEM_CALL, true, 0, began);
        spans_leave(spans, 0);
    }
}

void spans_mark_gap(Spans *spans, size_t index)
{
    Moment *now = &spans->now;

    now->gaps++;
    if (!spans->as_rows)
        APPEND(&spans->kept, SpanEvent, SPAN_GAP, index, .instructions = now->instructions,
               .time = now->time, .position = now->position);
}

void spans_clear(Spans *spans)
{
    while (spans->open.size)
        spans_leave(spans, SPAN_UNFINISHED);
    spans->starts++;
    spans->has_started = spans->is_caller_next = false;
    spans->callers_left = 0;
}
