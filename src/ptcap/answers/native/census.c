#include "census.h"

#define SAMPLE_SIZE 31
#define MOST_PATHS (1 << 20) /* further paths count as their callers, unless the census is flat */

#define LAST(buffer, Type) (ITEMS(buffer, Type) + LENGTH(buffer, Type) - 1)

static inline unsigned kind_of(const Census *census, int64_t function)
{
    return (uint64_t)function < census->kind_count ? census->kinds[function] : 0;
}

static inline Path *path_at(const Census *census, int64_t path)
{
    return ITEMS(&census->paths, Path) + path;
}

static inline Share *share_at(const Census *census, int64_t share)
{
    return ITEMS(&census->shares, Share) + share;
}

static inline int64_t path_below(Census *census, int64_t parent, int64_t function)
{
    const Path *path = path_at(census, parent);

    if (path->last_child && path_at(census, path->last_child)->function == function)
        return path->last_child;
    if (!census->is_flat && path->function == function)
        return parent;
    size_t count = LENGTH(&census->paths, Path);
    if (!census->is_flat && count >= MOST_PATHS) {
        const Entry *entry = table_probe(&census->children, parent + 1, function);
        return entry->first ? (int64_t)entry->value : parent;
    }
    uint64_t *child = table_at(&census->children, parent + 1, function);
    if (!*child) {
        APPEND(&census->paths, Path, parent, function, .share = -1);
        *child = LENGTH(&census->paths, Path) - 1;
    }
    return path_at(census, parent)->last_child = *child;
}

/* The newest call's share of a path. */
static inline int64_t share_of(Census *census, int64_t path)
{
    int64_t *share = &path_at(census, path)->share;

    if (*share < (int64_t)LAST(&census->calls, Call)->first_share) {
        APPEND(&census->shares, Share, path, .hides = *share);
        *share = LENGTH(&census->shares, Share) - 1;
    }
    return *share;
}

static void add_shares(Census *census, const Buffer *shares)
{
    for (size_t index = 0; index < LENGTH(shares, Share); index++) {
        const Share *share = ITEMS(shares, Share) + index;
        Share *sum = share_at(census, share_of(census, share->path));
        sum->calls += share->calls;
        for (int measure = 0; measure < MEASURES; measure++)
            sum->own[measure] += share->own[measure];
    }
}

static inline bool is_lower(const Ranked *one, const Ranked *other)
{
    return one->key != other->key ? one->key < other->key : one->index > other->index;
}

/* Put `ranked` in a heap, which has its lowest on top. A full one loses that. */
static void rank(Buffer *ranking, bool is_full, Ranked ranked)
{
    if (!is_full)
        APPEND(ranking, Ranked, 0);
    Ranked *heap = ITEMS(ranking, Ranked);
    size_t count = LENGTH(ranking, Ranked), at = is_full ? 0 : count - 1;

    if (PyErr_Occurred())
        return;
    if (is_full)
        Py_DECREF(heap->call);
    for (; !is_full && at && is_lower(&ranked, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    for (size_t child; is_full && (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_lower(&heap[child + 1], &heap[child]);
        if (!is_lower(&heap[child], &ranked))
            break;
        heap[at] = heap[child];
    }
    heap[at] = ranked;
    Py_INCREF(ranked.call);
}

/* Offer a call to one ranking. `*packed` is the call as Python gets it, made once it is needed. */
static inline void offer(Census *census, int which, uint64_t key, const Facts *facts,
                         const Buffer *shares, PyObject **packed)
{
    Buffer *ranking = &census->rankings[which];
    bool is_full =
        LENGTH(ranking, Ranked) >= (size_t)(which == BY_CHANCE ? SAMPLE_SIZE : census->keep);
    Ranked ranked = {key, facts->index, NULL};

    if (is_full && (!ranking->size || !is_lower(ITEMS(ranking, Ranked), &ranked)))
        return;
    if (!*packed && (*packed = PyBytes_FromStringAndSize(NULL, sizeof *facts + shares->size))) {
        memcpy(PyBytes_AS_STRING(*packed), facts, sizeof *facts);
        memcpy(PyBytes_AS_STRING(*packed) + sizeof *facts, shares->data, shares->size);
    }
    if ((ranked.call = *packed))
        rank(ranking, is_full, ranked);
}

static inline uint64_t scrambled(uint64_t number)
{
    number = (number + 1) * 0x9e3779b97f4a7c15;
    return (number ^ number >> 31) * 0xbf58476d1ce4e5b9;
}

/* The call is over. A scrap of inlined code that belongs to no call adds only to the total. */
static void count_call(Census *census, const Call *call, const Buffer *shares)
{
    const Facts *facts = &call->facts;
    PyObject *packed = NULL;

    if (census->only >= 0 && facts->index != census->only)
        return;
    for (int measure = 0; measure < MEASURES; measure++)
        (facts->is_cut ? census->cut_total : census->total)[measure] += call->alone[measure];
    if (facts->is_cut) {
        census->cut_count++;
        offer(census, CUT_SHORT, facts->cost[INSTRUCTIONS] + facts->cost[WAITED], facts, shares,
              &packed);
    } else if (facts->index >= 0) {
        census->count++;
        for (int measure = 0; measure < MEASURES; measure++) {
            if (facts->cost[measure])
                ++*table_at(&census->values, facts->cost[measure] + 1, measure);
            offer(census, measure, facts->cost[measure], facts, shares, &packed);
        }
        offer(census, BY_CHANCE, scrambled(facts->index), facts, shares, &packed);
    }
    Py_XDECREF(packed);
}

/* Count a call that was set aside, if there is one. */
static void retire(Census *census, Call *call)
{
    if (call) {
        count_call(census, call, &call->past);
        buffer_free(&call->past);
        free(call);
    }
}

/* Where the frame that holds the running machine code keeps its inlined call. */
static Call **pending_slot(Census *census)
{
    Level *level = LAST(&census->levels, Level);

    while (level > ITEMS(&census->levels, Level) && kind_of(census, level->function) & IS_INLINED)
        level--;
    return &level->pending;
}

/* The call that this stretch goes on with, or NULL. */
static Call *take_earlier(Census *census, const SpanEvent *event)
{
    Call *call = NULL;

    if (event->continues >= 0) {
        uint64_t *parked = table_at(&census->suspended, event->continues + 1, 0);
        call = (Call *)*parked;
        *parked = 0;
    }
    if (!call && kind_of(census, event->subject) & IS_INLINED) {
        Call **slot = pending_slot(census);
        call = *slot;
        *slot = NULL;
        if (call && call->facts.index >= 0 && event->flags & SPAN_CALLED) {
            retire(census, call);
            call = NULL;
        }
    }
    return call;
}

static void set_aside(Census *census, Call call, const SpanEvent *event, uint32_t serial)
{
    Call *kept = malloc(sizeof call);

    if (!kept) {
        buffer_free(&call.past);
        PyErr_NoMemory();
        return;
    }
    *kept = call;
    if (event->flags & SPAN_SUSPENDED) {
        *table_at(&census->suspended, serial + 1ull, 0) = (uintptr_t)kept;
    } else {
        Call **slot = pending_slot(census);
        retire(census, *slot);
        *slot = kept;
    }
}

/* Returns false if the frame is to count as any other function's does. */
static bool open_call(Census *census, const SpanEvent *event)
{
    int64_t index = event->flags & SPAN_CALLED ? census->entries++ : -1;

    if (index >= 0 && (!index || LAST(&census->entry_times, uint64_t)[-1] != event->time)) {
        APPEND(&census->entry_times, uint64_t, event->time);
        APPEND(&census->entry_times, uint64_t, index);
    }
    if (census->is_flat && census->calls.size)
        return false;
    Call *earlier = take_earlier(census, event);
    bool is_inlined = kind_of(census, event->subject) & IS_INLINED;
    bool is_scrap = index < 0 && is_inlined && (!earlier || earlier->facts.index < 0);
    index = Py_MAX(index, earlier ? earlier->facts.index : -1);
    if (census->only >= 0 && index != census->only && !is_scrap) {
        retire(census, earlier);
        if (is_inlined) /* so that its later stretches are known as its own */
            set_aside(census, (Call){.facts.index = index}, event, 0);
        return false;
    }

    Call *call = buffer_add(&census->calls, sizeof(Call));
    if (earlier) {
        *call = *earlier;
        free(earlier);
    } else { /* in parts, since gcc clears a whole one with a slow `rep stos` */
        call->facts = (Facts){-1,
                              event->subject,
                              index < 0 && !is_inlined,
                              .start = event->instructions,
                              .start_time = event->time,
                              .start_position = event->position - census->undrawn};
        memset(call->alone, 0, sizeof call->alone);
        call->past = (Buffer){0};
    }
    call->facts.index = index;
    call->first_share = LENGTH(&census->shares, Share);
    memcpy(call->began, census->now, sizeof call->began);
    return true;
}

static void close_call(Census *census, const SpanEvent *event, uint32_t serial)
{
    Call *call = LAST(&census->calls, Call);
    Call *outer = call > ITEMS(&census->calls, Call) ? call - 1 : NULL;
    size_t first = call->first_share * sizeof(Share);

    for (int measure = 0; measure < MEASURES; measure++) {
        int64_t cost = census->now[measure] - call->began[measure];
        call->facts.cost[measure] += cost;
        call->alone[measure] += cost;
        if (outer)
            outer->alone[measure] -= cost;
    }
    call->facts.end = event->instructions;
    call->facts.end_time = event->time;
    call->facts.end_position = event->position - census->undrawn;
    call->facts.is_cut |= !!(event->flags & SPAN_UNFINISHED);

    census->scratch.size = 0;
    if (outer || census->is_flat)
        buffer_append(&census->scratch, census->shares.data + first, census->shares.size - first);
    add_shares(census, &call->past);
    Buffer own = {census->shares.data + first, census->shares.size - first, 0};
    if (event->flags & SPAN_SUSPENDED || kind_of(census, event->subject) & IS_INLINED) {
        call->past.size = 0;
        buffer_append(&call->past, own.data, own.size);
        set_aside(census, *call, event, serial);
    } else {
        count_call(census, call, &own);
        if (call->past.data)
            buffer_free(&call->past);
    }
    for (size_t index = 0; index < LENGTH(&own, Share); index++)
        path_at(census, ITEMS(&own, Share)[index].path)->share = ITEMS(&own, Share)[index].hides;
    census->shares.size = first;
    census->calls.size -= sizeof(Call);
    if (outer)
        add_shares(census, &census->scratch);
    for (size_t index = 0; census->is_flat && index < LENGTH(&census->scratch, Share); index++) {
        const Share *share = ITEMS(&census->scratch, Share) + index;
        path_at(census, share->path)->calls += share->calls;
        for (int measure = 0; measure < MEASURES; measure++)
            path_at(census, share->path)->own[measure] += share->own[measure];
    }
}

/* The top frame ran until this event. */
static inline void advance(Census *census, const Level *top, const SpanEvent *event)
{
    int64_t waited = top->function == SPAN_SYSTEM_CALL ? event->position - census->position : 0;
    int64_t time = census->now[TIME] ? event->time - census->now[TIME] : 0;

    if (top->share >= 0) {
        int64_t *own = share_at(census, top->share)->own;
        own[INSTRUCTIONS] += event->instructions - census->now[INSTRUCTIONS];
        own[WAITED] += waited;
        own[TIME] += time;
    }
    if (!census->now[TIME] && event->time)
        for (size_t index = 0; index < LENGTH(&census->calls, Call); index++)
            ITEMS(&census->calls, Call)[index].began[TIME] = event->time;
    census->undrawn += waited < census->least_drawn_wait ? waited : 0;
    census->position = event->position;
    census->now[INSTRUCTIONS] = event->instructions;
    census->now[WAITED] += waited;
    census->now[TIME] = event->time;
}

static inline void follow(Census *census, const SpanEvent *event)
{
    const Level *top = LAST(&census->levels, Level);

    advance(census, top, event);
    if (event->kind == SPAN_ENTER) {
        bool is_call = kind_of(census, event->subject) & IS_WANTED && open_call(census, event);
        int64_t share = -1;
        if (census->calls.size) {
            int64_t path =
                is_call ? 0
                        : path_below(census, share_at(census, top->share)->path, event->subject);
            share = share_of(census, path);
            share_at(census, share)->calls += event->flags & SPAN_CALLED;
        }
        APPEND(&census->levels, Level, event->subject, share, census->entered++, is_call, NULL);
    } else if (event->kind == SPAN_GAP) {
        for (size_t index = 0; index < LENGTH(&census->calls, Call); index++)
            ITEMS(&census->calls, Call)[index].facts.is_cut = true;
    } else if (top > ITEMS(&census->levels, Level)) {
        census->levels.size -= sizeof(Level);
        retire(census, top->pending);
        if (top->is_call)
            close_call(census, event, top->serial);
    }
}

void census_follow(Census *census, const SpanEvent *events, size_t count)
{
    for (size_t index = 0; index < count; index++)
        follow(census, &events[index]);
}

void census_finish(Census *census)
{
    FOR_EACH_ENTRY(entry, &census->suspended)
    {
        if (entry->value)
            ((Call *)entry->value)->facts.is_cut = true;
        retire(census, (Call *)entry->value);
    }
    table_free(&census->suspended);
    for (size_t index = 0; index < LENGTH(&census->levels, Level); index++) {
        retire(census, ITEMS(&census->levels, Level)[index].pending);
        ITEMS(&census->levels, Level)[index].pending = NULL;
    }
}

void census_free(Census *census)
{
    Buffer *buffers[] = {&census->levels,  &census->calls, &census->shares,
                         &census->scratch, &census->paths, &census->entry_times};

    census_finish(census);
    for (size_t index = 0; index < LENGTH(&census->calls, Call); index++)
        buffer_free(&ITEMS(&census->calls, Call)[index].past);
    for (int which = 0; which < RANKINGS; which++) {
        for (size_t index = 0; index < LENGTH(&census->rankings[which], Ranked); index++)
            Py_XDECREF(ITEMS(&census->rankings[which], Ranked)[index].call);
        buffer_free(&census->rankings[which]);
    }
    for (size_t index = 0; index < Py_ARRAY_LENGTH(buffers); index++)
        buffer_free(buffers[index]);
    table_free(&census->children);
    table_free(&census->values);
}
