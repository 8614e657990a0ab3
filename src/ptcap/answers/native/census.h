/* Counts one thread's calls of one function, and keeps the trees of only the remarkable ones.
 *
 * All calls share one tree of paths. What a call spent on a path is a Share, and the shares of the
 * open calls lie one call after another in a buffer. A call within another starts at the root
 * again, and adds its shares to the outer one's when it ends.
 */
#pragma once

#include "../../decode/native/stacks/spans.h"

enum { INSTRUCTIONS, WAITED, TIME, MEASURES };
/* The rankings: one for each measure, and these. A ranking by chance is a fair sample. */
enum { CUT_SHORT = MEASURES, BY_CHANCE, RANKINGS };
/* What is known of each function, as bits. */
enum { IS_WANTED = 1, IS_INLINED = 2 };

typedef struct {
    int64_t path, calls, own[MEASURES];
    int64_t hides; /* the share of this path that an outer call has */
} Share;

typedef struct {
    int64_t parent, function;
    int64_t calls, own[MEASURES]; /* of all calls together */
    int64_t share;                /* the newest, or -1 */
    int64_t last_child;
} Path;

/* What Python gets of a call, followed by its shares. */
typedef struct {
    int64_t index; /* among the thread's calls, or -1 if its entry was not seen */
    int64_t function, is_cut;
    int64_t start, end, start_time, end_time, start_position, end_position;
    int64_t cost[MEASURES];
} Facts;

/* A call may run in several stretches: on a fiber, or inlined and mixed with its caller's code. */
typedef struct {
    Facts facts;
    int64_t alone[MEASURES]; /* the cost, less that of the calls of the function within it */
    int64_t began[MEASURES]; /* the thread's cost when this stretch did */
    size_t first_share;
    Buffer past; /* the shares of earlier stretches */
} Call;

typedef struct {
    int64_t function, share; /* which is -1 outside the calls */
    uint32_t serial;
    bool is_call;
    Call *pending; /* an inlined call in this frame's code, which may yet go on */
} Level;

typedef struct {
    uint64_t key;
    int64_t index;
    PyObject *call;
} Ranked;

typedef struct {
    PyObject_HEAD
    Py_ssize_t keep;
    long long only, least_drawn_wait;
    int is_flat;

    const uint8_t *kinds;
    size_t kind_count;
    int64_t now[MEASURES], undrawn;
    uint64_t position;
    uint32_t entered;
    Buffer levels, calls, shares, scratch, paths;
    Table children, suspended;

    int64_t count, cut_count, total[MEASURES], cut_total[MEASURES];
    int64_t entries;
    Buffer entry_times; /* pairs: a time, and the index of the first call that began then */
    Table values;       /* by a value plus 1 and its measure, the calls that have it */
    Buffer rankings[RANKINGS];
} Census;

void census_follow(Census *census, const SpanEvent *events, size_t count);
/* Count the calls that were suspended and never resumed. */
void census_finish(Census *census);
void census_free(Census *census);
