/*
 * Packs a log's VALUES entries into a block of the records that go beside the stream, which
 * reader/session/values.py specifies. It leaves out what would mislead:
 *
 * - An entry whose instruction did not run, as the thread stopped first. It will be logged again.
 * - A result of a call whose arguments were not logged. Only a call makes a new frame, so each call
 *   ends the wait for a result from its place on the stack, also after a longjmp.
 */
#pragma once

#include <stddef.h>
#include <string.h>

#include "../../../../reader/native/packed_values.h"
#include "log.h"

#define FIRST_RESULT 254 /* the ids from here on are those of results */
#define SAME_FRAME 1     /* in a record's word: the frame is that of an earlier record */
#define USUAL_VALUES (VALUES_HEAD + 8) /* the size of an entry with one word */
#define WAITING_BITS (1 << 19)         /* one for each 8 bytes of 4 MiB of stack */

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
    uint8_t *block, *out; /* with `room_for_records` */
    struct models *models;
    uint64_t key, plain_size;
};

/* A record is at most 18 bytes for an entry of 8, and less than that share of a longer one. */
static inline size_t room_for_records(size_t log_size)
{
    return sizeof(struct block_head) + 3 * (log_size + 2 * sizeof(struct held));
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

    if (was != waiting)
        *byte ^= bit;
    return was;
}

/* For an entry whose instruction has run. `offset` is that of the next packet. */
static inline __attribute__((always_inline)) void
put_values(struct value_job *job, const uint8_t *entry, uint32_t size, uint64_t offset)
{
    uint64_t head = word_of(entry);
    bool was_waiting = set_waiting(job->state, head >> 32, !is_result(head));

    if (is_result(head) && !was_waiting)
        return;
    uint64_t step = offset - job->key;

    head |= was_waiting && !is_result(head) ? SAME_FRAME : 0;
    job->out = size == USUAL_VALUES
                   ? pack_record(job->out, job->models, step, head, entry, USUAL_VALUES)
                   : pack_record(job->out, job->models, step, head, entry, size);
    job->key = offset;
    job->plain_size += sizeof offset + size;
}

/* `offset` is no later than that of any record that is to come. */
void begin_block(struct value_job *job, uint64_t offset);
/* Returns its size, which is 0 if it has no records. */
size_t end_block(struct value_job *job);

/* For any other VALUES entry. `ip` is the start of its path. */
void hold_values(struct value_job *job, const uint8_t *entry, uint32_t size, uint64_t offset,
                 uint64_t ip, bool traced);

/* For an entry of any other kind. */
void follow_frames(struct value_job *job, const uint8_t *entry);
