#include "batch.h"

#include <string.h>
#include <unistd.h>

enum { MAX_PADDING = 7, WINDOW = 1024, MAX_SPAN = 16 << 20 };
enum { AUX_TRUNCATED = 1, AUX_OVERWRITE = 2, AUX_PARTIAL = 4 };

/* PERF_RECORD_AUX, up to its trailer */
struct aux {
    struct header header;
    uint64_t offset, size, flags;
};

/* struct perf_record_auxtrace */
struct auxtrace {
    struct header header;
    uint64_t size, offset, reference;
    uint32_t idx, tid, cpu, reserved;
};

/* The bytes of the file from `start`, which hold the record at batch->end. */
struct window {
    int descriptor;
    uint64_t start, file_end;
    size_t size;
    char bytes[WINDOW];
};

static bool is_whole(struct header header, size_t room)
{
    return header.size >= sizeof header && header.size <= room && header.type <= LAST_TYPE;
}

static bool is_wanted(struct header header, const char *wanted)
{
    return wanted[header.type < TABLE_SIZE ? header.type : TABLE_SIZE - 1];
}

size_t skip(const char *records, size_t length, size_t at, const char *wanted)
{
    struct header header;

    while (length - at >= sizeof header) {
        memcpy(&header, records + at, sizeof header);
        if (!is_whole(header, length - at) || is_wanted(header, wanted))
            break;
        at += header.size;
    }
    return at;
}

static void move_window(struct window *window, uint64_t start)
{
    uint64_t remain = window->file_end - start;
    size_t wanted = remain < WINDOW ? remain : WINDOW;
    ssize_t size = pread(window->descriptor, window->bytes, wanted, start);

    window->start = start;
    window->size = size < 0 ? 0 : size; /* the caller's own read will meet the error */
}

/* The record at `at`, if the window has all of it. */
static const char *record_at(const struct window *window, uint64_t at, struct header *header)
{
    size_t within = at - window->start;

    if (within + sizeof *header > window->size)
        return NULL;
    memcpy(header, window->bytes + within, sizeof *header);
    return is_whole(*header, window->size - within) ? window->bytes + within : NULL;
}

/* The newest group of AUX records that have the flags and the trailer of this one, but its time. */
static struct group *find_aux(struct batch *batch, const char *record, struct header header,
                              size_t time_at)
{
    size_t from = offsetof(struct aux, flags), after = time_at + sizeof(uint64_t);

    if (time_at < from || time_at >= header.size || after > header.size)
        time_at = after = header.size;
    for (size_t index = batch->group_count; index--;) {
        struct group *group = &batch->groups[index];

        if (!memcmp(&group->header, &header, sizeof header) &&
            !memcmp(group->head + from, record + from, time_at - from) &&
            !memcmp(group->head + after, record + after, header.size - after))
            return group;
    }
    return NULL;
}

/* The group of chunks from buffer `idx`, and its first record. */
static struct group *find_chunks(struct batch *batch, uint32_t idx, struct auxtrace *first)
{
    for (size_t index = 0; index < batch->group_count; index++) {
        struct group *group = &batch->groups[index];

        if (group->header.type == RECORD_AUXTRACE) {
            memcpy(first, group->head, sizeof *first);
            if (first->idx == idx)
                return group;
        }
    }
    return NULL;
}

static void set_head(struct group *group, const char *record, uint64_t at)
{
    memcpy(group->head, record, group->header.size);
    group->head_at = at;
}

static struct group *new_group(struct batch *batch, struct header header)
{
    struct group *group = &batch->groups[batch->group_count++];

    group->header = header;
    group->count = 0;
    return group;
}

static bool add_aux(struct batch *batch, const char *record, struct header header, size_t time_at)
{
    struct aux aux;

    if (header.size < sizeof aux || header.size > MAX_HEAD)
        return false;
    memcpy(&aux, record, sizeof aux);
    if (aux.flags & (AUX_TRUNCATED | AUX_OVERWRITE | AUX_PARTIAL) ||
        aux.offset + aux.size <= aux.offset)
        return false;
    struct group *group = find_aux(batch, record, header, time_at);
    /* A group of chunks must be preceded by the same AUX records as it is in the file. */
    if (!group || group->end != aux.offset || group < batch->last_chunks)
        group = new_group(batch, header);
    set_head(group, record, batch->end);
    group->members[group->count++] = (struct extent){aux.offset, aux.size};
    group->end = aux.offset + aux.size;
    return true;
}

static bool add_chunk(struct batch *batch, struct window *window, const char *record,
                      struct header header)
{
    struct auxtrace chunk, first;
    uint64_t payload = batch->end + sizeof chunk;

    if (header.size != sizeof chunk)
        return false;
    memcpy(&chunk, record, sizeof chunk);
    if (chunk.size <= MAX_PADDING || chunk.size > window->file_end - payload ||
        chunk.offset + chunk.size < chunk.offset)
        return false;
    struct group *group = find_chunks(batch, chunk.idx, &first);
    if (group && (chunk.tid != first.tid || chunk.cpu != first.cpu || chunk.offset > group->end ||
                  group->end - chunk.offset > group->zeros))
        return false;

    move_window(window, payload + chunk.size - MAX_PADDING);
    if (window->size < MAX_PADDING)
        return false;
    if (group) {
        group->members[group->count - 1].size -= group->end - chunk.offset;
    } else {
        group = batch->last_chunks = new_group(batch, header);
        set_head(group, (const char *)&chunk, batch->end);
    }
    group->members[group->count++] = (struct extent){payload, chunk.size};
    group->end = chunk.offset + chunk.size;
    for (group->zeros = 0; group->zeros < MAX_PADDING; group->zeros++)
        if (window->bytes[MAX_PADDING - 1 - group->zeros])
            break;
    batch->end = payload + chunk.size;
    return true;
}

void scan_batch(struct batch *batch, int descriptor, uint64_t start, uint64_t end,
                const char *wanted, size_t time_at)
{
    struct window window = {.descriptor = descriptor, .start = start, .file_end = end};
    struct header header;

    batch->end = start;
    batch->last_chunks = batch->groups;
    batch->group_count = batch->kept_size = 0;
    for (size_t members = 0; members < MAX_MEMBERS && batch->end - start < MAX_SPAN;) {
        const char *record = record_at(&window, batch->end, &header);

        if (!record) {
            move_window(&window, batch->end);
            if (!(record = record_at(&window, batch->end, &header)))
                return;
        }
        if (header.type == RECORD_AUXTRACE) {
            if (!add_chunk(batch, &window, record, header))
                return;
            members++;
            continue;
        }
        if (batch->kept_size + header.size > MAX_KEPT)
            return;
        if (header.type == RECORD_AUX && add_aux(batch, record, header, time_at))
            members++;
        else if (is_wanted(header, wanted))
            return;
        memcpy(batch->kept + batch->kept_size, record, header.size);
        batch->kept_size += header.size;
        batch->end += header.size;
    }
}
