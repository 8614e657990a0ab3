/*
 * Copies a log's VALUES entries to the records that go beside the stream, which
 * docs/session-format.md describes. It leaves out what would mislead:
 *
 * - An entry whose instruction did not run, as the thread stopped first. It will be logged again.
 * - A result of a call whose arguments were not logged. Only a call makes a new frame, so each call
 *   ends the wait for a result from its place on the stack, also after a longjmp.
 */
#pragma once

#include <stddef.h>

#include "log.h"

#define FIRST_RESULT 254       /* the ids from here on are those of results */
#define SAME_FRAME 1           /* in a record's word: the frame is that of an earlier record */
#define WAITING_BITS (1 << 19) /* one for each 8 bytes of 4 MiB of stack */

/* The program may have written anything into its log, so the size is kept apart. */
struct held {
    uint32_t size; /* of the entry, or 0 */
    uint64_t offset;
    uint8_t entry[LARGEST_VALUES];
};

/* What lasts from one piece of a thread's log to the next. It starts as zeros. */
struct values {
    uint64_t ip; /* at which the path of the held entries starts */
    struct held arguments, result;
    uint8_t waiting[WAITING_BITS / 8];
};

struct value_job {
    struct values *state; /* NULL without --values */
    const uint8_t *seen;  /* how far the log has been followed */
    uint8_t *records;     /* for the caller to free */
    size_t size, capacity;
    bool failed;
};

/* Follows the entries up to `end`, none of which is a VALUES one. */
void follow_frames(struct value_job *job, const uint8_t *end);

/* Takes the entry that is next. `offset` is that of the next packet, and `ip` the path's start. */
void hold_values(struct value_job *job, uint32_t size, uint64_t offset, uint64_t ip, bool traced);
