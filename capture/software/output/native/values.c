#include "values.h"

static uint32_t word_at(const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof value);
    return value;
}

static void release(struct value_job *job, bool has_run)
{
    struct held *both[] = {&job->state->arguments, &job->state->result};

    for (int i = 0; i < 2; i++) {
        if (has_run && both[i]->size)
            put_values(job, both[i]->entry, both[i]->size, both[i]->offset);
        both[i]->size = 0;
    }
}

static bool goes_nowhere(const struct values *state, const uint8_t *entry)
{
    return kind_of(word_at(entry)) == LOG_INTERRUPT ||
           (word_at(entry) == LOG_FAR << 4 && !memcmp(entry + 4, &state->ip, sizeof state->ip));
}

void follow_frames(struct value_job *job, const uint8_t *entry)
{
    unsigned kind = kind_of(word_at(entry));

    if (kind != LOG_BORN && kind != LOG_TIME)
        release(job, !goes_nowhere(job->state, entry));
    if (is_call(kind))
        set_waiting(job->state, word_at(entry + entry_size(word_at(entry)) - 4), false);
}

void hold_values(struct value_job *job, const uint8_t *entry, uint32_t size, uint64_t offset,
                 uint64_t ip, bool traced)
{
    bool of_result = is_result(word_at(entry));
    struct held *held = of_result ? &job->state->result : &job->state->arguments;

    if (!of_result)
        release(job, false);
    if (of_result ? held->size != 0 : !traced)
        return;
    job->state->ip = ip;
    held->size = size;
    held->offset = offset;
    memcpy(held->entry, entry, size);
}

void begin_block(struct value_job *job, uint64_t offset)
{
    const struct values *state = job->state;

    job->key = state->arguments.size ? state->arguments.offset
               : state->result.size  ? state->result.offset
                                     : offset;
    job->out = job->block + sizeof(struct block_head);
    *(struct block_head *)job->block = (struct block_head){.base = job->key, .least = job->key};
    memset(job->models, 0, sizeof *job->models);
}

size_t end_block(struct value_job *job)
{
    struct block_head *head = (struct block_head *)job->block;

    if (!job->plain_size)
        return 0;
    head->size = job->out - job->block - sizeof *head;
    head->plain_size = job->plain_size;
    head->most = job->key;
    return job->out - job->block;
}
