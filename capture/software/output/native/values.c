#include "values.h"

#include <stdlib.h>
#include <string.h>

static uint32_t word_at(const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof value);
    return value;
}

/* Sets whether the call that has its return address there is awaited, and returns whether it was.
 */
static bool set_waiting(struct values *state, uint32_t pointer, bool waiting)
{
    unsigned place = pointer / 8 % WAITING_BITS, bit = 1u << place % 8;
    uint8_t *byte = &state->waiting[place / 8];
    bool was = *byte & bit;

    if (was != waiting)
        *byte ^= bit;
    return was;
}

static void put_record(struct value_job *job, const struct held *held)
{
    size_t size = sizeof held->offset + held->size;

    if (job->size + size > job->capacity) {
        size_t capacity = 2 * job->capacity + 4 * sizeof *held;
        uint8_t *records = realloc(job->records, capacity);

        job->failed |= !records;
        if (!records)
            return;
        job->records = records;
        job->capacity = capacity;
    }
    memcpy(job->records + job->size, &held->offset, sizeof held->offset);
    memcpy(job->records + job->size + sizeof held->offset, held->entry, held->size);
    job->size += size;
}

static void release(struct value_job *job, bool has_run)
{
    struct values *state = job->state;
    struct held *arguments = &state->arguments, *result = &state->result;

    if (has_run && arguments->size) {
        if (set_waiting(state, word_at(arguments->entry + 4), true))
            arguments->entry[0] |= SAME_FRAME;
        put_record(job, arguments);
    }
    if (has_run && result->size && set_waiting(state, word_at(result->entry + 4), false))
        put_record(job, result);
    arguments->size = result->size = 0;
}

static bool goes_nowhere(const struct values *state, const uint8_t *entry)
{
    return kind_of(word_at(entry)) == LOG_INTERRUPT ||
           (word_at(entry) == LOG_FAR << 4 && !memcmp(entry + 4, &state->ip, sizeof state->ip));
}

void follow_frames(struct value_job *job, const uint8_t *end)
{
    struct values *state = job->state;
    bool holds = state->arguments.size || state->result.size;

    for (const uint8_t *at = job->seen; at < end;) {
        uint32_t word = word_at(at);
        unsigned kind = kind_of(word), size = entry_size(word);

        if (kind == LOG_VALUES || size > (size_t)(end - at))
            break; /* the program has changed its log since the encoder read it */
        if (holds && kind != LOG_BORN && kind != LOG_TIME) {
            release(job, !goes_nowhere(state, at));
            holds = false;
        }
        at += size;
        if (kind == LOG_NEAR_CALL || kind == LOG_FAR_CALL || kind == LOG_INDIRECT_CALL)
            set_waiting(state, word_at(at - sizeof(uint32_t)), false);
    }
    job->seen = end;
}

void hold_values(struct value_job *job, uint32_t size, uint64_t offset, uint64_t ip, bool traced)
{
    struct values *state = job->state;
    const uint8_t *entry = job->seen;
    bool is_result = word_at(entry) >> 24 >= FIRST_RESULT;
    struct held *held = is_result ? &state->result : &state->arguments;

    job->seen += size;
    if (!is_result)
        release(job, false);
    if (is_result ? held->size != 0 : !traced)
        return;
    state->ip = ip;
    held->size = size;
    held->offset = offset;
    memcpy(held->entry, entry, size);
}
