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
#include <string.h>

#include "log.h"

#define FIRST_RESULT 254       /* the ids from here on are those of results */
#define SAME_FRAME 1           /* in a record's word: the frame is that of an earlier record */
#define WAITING_BITS (1 << 19) /* one for each 8 bytes of 4 MiB of stack */

/* An entry that waits for the next, which tells whether its instruction ran. */
struct held {
    uint32_t size; /* or 0 */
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
    uint8_t *out;         /* with `room_for_records` */
};

/* A record is at most twice its entry. */
static inline size_t room_for_records(size_t log_size)
{
    return 2 * log_size + 2 * sizeof(struct held);
}

static inline bool is_result(uint32_t word)
{
    return word >> 24 >= FIRST_RESULT;
}

static inline bool holds_values(const struct values *state)
{
    return state->arguments.size || state->result.size;
}

/* Sets whether the call that has its return address there is awaited, and returns if it was. */
static inline bool set_waiting(struct values *state, uint32_t pointer, bool waiting)
{
    unsigned place = pointer / 8 % WAITING_BITS, bit = 1u << place % 8;
    uint8_t *byte = &state->waiting[place / 8];
    bool was = *byte & bit;

    *byte = (*byte & ~bit) | (waiting ? bit : 0);
    return was;
}

/* For an entry whose instruction has run. `offset` is that of the next packet. */
static inline void put_values(struct value_job *job, const uint8_t *entry, uint32_t size,
                              uint64_t offset)
{
    uint32_t head[2];

    memcpy(head, entry, sizeof head);
    bool was_waiting = set_waiting(job->state, head[1], !is_result(head[0]));

    if (is_result(head[0]) && !was_waiting)
        return;
    head[0] |= was_waiting && !is_result(head[0]) ? SAME_FRAME : 0;
    memcpy(job->out, &offset, sizeof offset);
    memcpy(job->out + sizeof offset, &head[0], sizeof *head);
    if (size == 2 * VALUES_HEAD) /* the usual size needs no call */
        memcpy(job->out + sizeof offset + 4, entry + 4, 2 * VALUES_HEAD - 4);
    else
        memcpy(job->out + sizeof offset + 4, entry + 4, size - 4);
    job->out += sizeof offset + size;
}

/* For any other VALUES entry. `ip` is the start of its path. */
void hold_values(struct value_job *job, const uint8_t *entry, uint32_t size, uint64_t offset,
                 uint64_t ip, bool traced);

/* For an entry of any other kind. */
void follow_frames(struct value_job *job, const uint8_t *entry);
