/* Packet formats: Intel SDM volume 3, "Trace Packets and Data Types". */
#include "encoder.h"

#include <stdlib.h>
#include <string.h>

enum { TIP_PGD = 0x01, TIP = 0x0d, TIP_PGE = 0x11, TSC = 0x19, FUP = 0x1d };
enum { IP_UPDATE_16 = 1, IP_UPDATE_32 = 2, IP_SEXT_48 = 3, IP_FULL = 6 };

#define MODE_EXEC_64 0x0199
#define PSB_HALF 0x8202820282028202
#define PSBEND 0x2302

#define TNT_BATCH 42      /* outcomes gathered before any is written: seven full packets */
#define MOST_PER_PATH 256 /* bytes of packets */

/* Writes the low `size` bytes of `value`. There is always room for all eight. */
static void put(struct encoder *e, struct job *job, uint64_t value, unsigned size)
{
    memcpy(job->packets + job->size, &value, sizeof value);
    job->size += size;
    e->until_psb -= size;
}

/* Writes short TNT packets, six outcomes each, and unless `all` keeps the remainder back. */
static void put_tnt(struct encoder *e, struct job *job, bool all)
{
    uint8_t *start = job->packets + job->size, *at = start;
    uint64_t tnt = e->tnt;
    unsigned count = e->tnt_count;

    for (; count >= 6; count -= 6)
        *at++ = 0x80 | (tnt >> (count - 6) & 0x3f) << 1;
    if (all && count) {
        *at++ = (1u << count | (tnt & ((1u << count) - 1))) << 1;
        count = 0;
    }
    e->tnt_count = count;
    job->size += at - start;
    e->until_psb -= at - start;
}

static void put_ip(struct encoder *e, struct job *job, unsigned opcode, uint64_t ip)
{
    static const uint8_t sizes[] = {
        [IP_UPDATE_16] = 2,
        [IP_UPDATE_32] = 4,
        [IP_SEXT_48] = 6,
        [IP_FULL] = 8,
    };
    uint64_t changed = e->has_last_ip ? ip ^ e->last_ip : UINT64_MAX;
    bool fits_48 = (uint64_t)((int64_t)(ip << 16) >> 16) == ip;
    unsigned form = !(changed >> 16)   ? IP_UPDATE_16
                    : !(changed >> 32) ? IP_UPDATE_32
                    : fits_48          ? IP_SEXT_48
                                       : IP_FULL;

    put_tnt(e, job, true);
    put(e, job, form << 5 | opcode, 1);
    put(e, job, ip, sizes[form]);
    e->last_ip = ip;
    e->has_last_ip = true;
}

static void put_time(struct encoder *e, struct job *job)
{
    put_tnt(e, job, true);
    if (e->timed)
        put(e, job, e->time << 8 | TSC, 8);
}

static void put_psb(struct encoder *e, struct job *job)
{
    put_tnt(e, job, true);
    e->until_psb = PSB_PERIOD;
    e->has_last_ip = false; /* perf would expand a short address against the one before the PSB */
    e->return_count = 0;
    e->time++; /* readers take two PSBs of one time for an overlap of snapshots */
    put(e, job, PSB_HALF, 8);
    put(e, job, PSB_HALF, 8);
    put_time(e, job);
    put(e, job, MODE_EXEC_64, 2);
    if (e->enabled)
        put_ip(e, job, FUP, e->ip);
    put(e, job, PSBEND, 2);
}

static void advance_time(struct encoder *e, uint64_t time)
{
    if (time > e->time)
        e->time = time;
}

static bool wanted(const struct encoder *e, const struct job *job)
{
    for (size_t i = 0; e->filtered && i < job->range_count; i++)
        if (job->ranges[i].start <= e->ip && e->ip < job->ranges[i].end)
            return true;
    return !e->filtered;
}

static void enable(struct encoder *e, struct job *job)
{
    if (e->enabled || !wanted(e, job))
        return;
    if (e->until_psb <= 0)
        put_psb(e, job);
    put_time(e, job);
    put_ip(e, job, TIP_PGE, e->ip);
    e->enabled = true;
}

/* The thread enters the kernel: by its own instruction, or `async`, before the one at e->ip. */
static void disable(struct encoder *e, struct job *job, bool async)
{
    if (!e->enabled)
        return;
    if (async)
        put_ip(e, job, FUP, e->ip);
    put_tnt(e, job, true);
    put(e, job, TIP_PGD, 1);
    e->enabled = false;
}

static void add_outcomes(struct encoder *e, unsigned count, unsigned last)
{
    e->tnt = e->tnt << count | last;
    e->tnt_count += count;
}

static void push_return(struct encoder *e, uint64_t address)
{
    e->returns[++e->return_top % RETURN_DEPTH] = address;
    e->return_count += e->return_count < RETURN_DEPTH;
}

/* Whether the return goes where decoders expect. If not, nothing on their stack is trusted. */
static bool pop_return(struct encoder *e)
{
    if (!e->compress_returns || !e->return_count ||
        e->returns[e->return_top-- % RETURN_DEPTH] != e->ip) {
        e->return_count = 0;
        return false;
    }
    e->return_count--;
    return true;
}

static void jump(struct encoder *e, struct job *job, bool is_return)
{
    if (!e->enabled) {
        enable(e, job);
    } else if (!wanted(e, job)) {
        put_ip(e, job, TIP_PGD, e->ip);
        e->enabled = false;
    } else if (is_return && pop_return(e)) {
        add_outcomes(e, 1, 1);
    } else {
        put_ip(e, job, TIP, e->ip);
    }
}

/* `payload` is the target of an indirect branch, or else a TSC. */
static void follow(struct encoder *e, struct job *job, const struct path *path, uint64_t payload)
{
    if (path->born > e->time) {
        /* Decoders must see time pass the code's MMAP2, as a page fault would show them. */
        bool was_enabled = e->enabled;

        e->time = path->born;
        if (was_enabled && e->timed) {
            disable(e, job, true);
            enable(e, job);
        }
    }
    if (e->enabled)
        add_outcomes(e, path->branches, path->taken);
    if (path->pushed)
        push_return(e, path->pushed);

    switch (path->kind) {
    case DIRECT:
        e->ip = path->next;
        if (wanted(e, job)) {
            enable(e, job);
        } else if (e->enabled) {
            /* The address on the TIP.PGD tells this from an interrupt. */
            put_ip(e, job, FUP, e->ip);
            put_ip(e, job, TIP_PGD, e->ip);
            e->enabled = false;
        }
        break;
    case INDIRECT:
    case RETURN:
        e->ip = payload;
        jump(e, job, path->kind == RETURN);
        break;
    case RESUME:
        e->ip = path->next;
        advance_time(e, payload);
        enable(e, job);
        break;
    case KERNEL:
    case INTERRUPT:
        if (e->enabled) {
            disable(e, job, path->kind == INTERRUPT);
            advance_time(e, payload);
            put_time(e, job);
        }
        break;
    }
    if (e->tnt_count >= TNT_BATCH)
        put_tnt(e, job, false);
    if (e->enabled && e->until_psb <= 0)
        put_psb(e, job);
}

/* The hot loop: takes the paths that need nothing but outcomes noted, until a batch is full. */
static void follow_plain(struct encoder *e, struct job *job)
{
    const struct path *paths = job->paths, *last = NULL;
    const uint8_t *log = job->log, *end = job->log_end - sizeof(uint32_t);
    uint64_t tnt = e->tnt, time = e->time;
    size_t path_count = job->path_count;
    unsigned count = e->tnt_count;

    for (uint32_t id; log <= end && count < TNT_BATCH; log += sizeof id) {
        memcpy(&id, log, sizeof id);
        if (id >= path_count || paths[id].kind != DIRECT || paths[id].born > time)
            break;
        last = &paths[id];
        tnt = tnt << last->branches | last->taken;
        count += last->branches;
        if (last->pushed)
            push_return(e, last->pushed);
    }
    if (last)
        e->ip = last->next;
    e->tnt = tnt;
    e->tnt_count = count;
    job->log = log;
}

static bool take(struct job *job, void *value, size_t size)
{
    if ((size_t)(job->log_end - job->log) < size)
        return false;
    memcpy(value, job->log, size);
    job->log += size;
    return true;
}

static bool make_room(struct job *job)
{
    if (job->size + MOST_PER_PATH <= job->capacity)
        return true;
    size_t capacity = 2 * job->capacity + (job->log_end - job->log) / 8 + MOST_PER_PATH;
    uint8_t *packets = realloc(job->packets, capacity);

    if (!packets)
        return false;
    job->packets = packets;
    job->capacity = capacity;
    return true;
}

enum outcome encode_log(struct encoder *e, struct job *job)
{
    while (job->log < job->log_end) {
        uint32_t id;
        uint64_t payload = 0;

        if (!make_room(job))
            return NO_MEMORY;
        if (e->enabled && !e->filtered && e->until_psb > 0) {
            follow_plain(e, job);
            if (e->tnt_count >= TNT_BATCH || job->log == job->log_end) {
                put_tnt(e, job, false);
                continue;
            }
        }
        if (!take(job, &id, sizeof id) || id >= job->path_count)
            return BAD_LOG;
        if (job->paths[id].kind != DIRECT && !take(job, &payload, sizeof payload))
            return BAD_LOG;
        follow(e, job, &job->paths[id], payload);
    }
    return ENCODED;
}
