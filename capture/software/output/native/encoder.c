/* Follows a thread's log, and decides which packets each entry needs. */
#include "encoder.h"
#include "packets.h"

#include <string.h>

#define NO_IP 0x5555555555555555 /* which no address is near */

#define TNT_BATCH 42 /* outcomes gathered before any is written: seven full packets */
#define TNT_FULL (1ull << TNT_BATCH)
#define BEFORE_A_BRANCH 48 /* bytes of a TIP.PGE, and of the timestamps around it */
#define MOST_PER_ENTRY 256 /* bytes of packets */

/* So many bytes end on a multiple of 8, as perf's records do: the next can then be aligned. */
#define LARGE_LOT 16384

HOT uint32_t get32(const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof value);
    return value;
}

HOT uint64_t get64(const uint8_t *at)
{
    uint64_t value;

    memcpy(&value, at, sizeof value);
    return value;
}

static void put_time(struct encoder *e)
{
    put_tnt(&e->state);
    if (e->timed)
        put(&e->state, e->time << 8 | TSC, 8);
}

/* The place in the thread's stream of the next packet. */
static uint64_t position(const struct encoder *e, const struct job *job)
{
    return e->written + (e->state.out - job->packets);
}

static void put_psb_if_due(struct encoder *e, const struct job *job)
{
    struct state *s = &e->state;

    if (position(e, job) < e->next_psb)
        return;
    put_tnt(s);
    e->next_psb = position(e, job) + PSB_PERIOD;
    s->last_ip = NO_IP; /* perf would expand a short address against the one before the PSB */
    s->known_calls = 0;
    e->time++; /* readers take two PSBs of one time for an overlap of snapshots */
    put(s, PSB_HALF, 8);
    put(s, PSB_HALF, 8);
    put_time(e);
    put(s, MODE_EXEC_64, 2);
    if (s->enabled)
        put_ip(s, FUP);
    put(s, PSBEND, 2);
}

static void advance_time(struct encoder *e, uint64_t time)
{
    if (time > e->time)
        e->time = time;
}

static bool wanted(const struct encoder *e, const struct job *job)
{
    for (size_t i = 0; e->filtered && i < job->range_count; i++)
        if (job->ranges[i].start <= e->state.ip && e->state.ip < job->ranges[i].end)
            return true;
    return !e->filtered;
}

static void enable(struct encoder *e, const struct job *job)
{
    if (e->state.enabled || !e->state.running || !wanted(e, job))
        return;
    if (e->next_psb < position(e, job) + BEFORE_A_BRANCH)
        e->next_psb = 0; /* lldb shows an instruction twice if a PSB comes right after a TIP.PGE */
    put_psb_if_due(e, job);
    put_time(e);
    put_ip(&e->state, TIP_PGE);
    e->state.enabled = true;
}

/* The thread enters the kernel: by its own instruction, or `async`, before the one at its ip. */
static void disable(struct state *s, bool async)
{
    if (async)
        put_ip(s, FUP);
    put_tnt(s);
    put(s, TIP_PGD, 1);
    s->enabled = false;
}

HOT void add_outcomes(struct state *s, unsigned count, unsigned outcomes)
{
    s->tnt = s->tnt << count | outcomes;
}

HOT void add_path(struct state *s, uint32_t word)
{
    add_outcomes(s, (uint8_t)word >> 1 & 7, word & 1);
}

HOT void add_rounds(struct state *s, uint32_t word)
{
    unsigned count = word >> 24 < MOST_OF_ROUNDS ? word >> 24 : MOST_OF_ROUNDS;

    add_outcomes(s, count, word >> 8 & 0xffff);
}

HOT void push_call(const struct encoder *e, struct state *s, uint64_t address, uint32_t pointer)
{
    *++s->call = (struct call){address, pointer, 0};
    s->known_calls += s->known_calls < e->most_known_calls;
}

HOT uint32_t pointer_of(const uint8_t *entry, unsigned kind)
{
    return get32(entry + (kind == LOG_NEAR_CALL ? NEAR_CALL_SIZE : LONG_SIZE) - sizeof(uint32_t));
}

/* Moves the ip to where a branch leads, and notes a call. Returns the size of its entry. */
HOT unsigned take_branch(struct encoder *e, struct state *s, const uint8_t *entry, unsigned kind)
{
    uint32_t word = get32(entry);
    uint64_t after = s->ip + length_of(word);

    if (kind == LOG_NEAR) {
        s->ip += (int64_t)(int32_t)word >> 8;
        return NEAR_SIZE;
    }
    if (is_call(kind))
        push_call(e, s, after, pointer_of(entry, kind));
    if (kind == LOG_NEAR_CALL) {
        s->ip = after + (int32_t)get32(entry + 4);
        return NEAR_CALL_SIZE;
    }
    s->ip = get64(entry + 4);
    return LONG_SIZE;
}

/* For a thread that is all being traced. An irregular branch always gets a TIP. */
HOT void put_target(struct encoder *e, struct state *s, struct job *job, unsigned kind,
                    uint32_t pointer)
{
    if (kind == LOG_RETURN && LIKELY(is_regular_return(s->call, s->ip, pointer))) {
        s->call--;
        if (LIKELY(s->known_calls)) {
            s->known_calls--;
            add_outcomes(s, 1, 1);
        } else {
            put_ip(s, TIP);
        }
        return;
    }
    put_tnt(s);
    uint64_t offset = e->written + (s->out - job->packets);

    if (kind == LOG_RETURN ||
        (kind == LOG_INDIRECT && UNLIKELY(!is_regular_jump(s->call, offset, pointer)))) {
        note_irregular(&job->pointers, e->calls, s->call, offset, pointer);
        s->call = e->calls;
        s->known_calls = 0;
    }
    put_address(s, TIP);
}

HOT void put_tnt_batch(struct state *s)
{
    if (UNLIKELY(s->tnt >= TNT_FULL))
        put_full_tnts(s, TNT_BATCH / 6);
}

static void follow_branch(struct encoder *e, struct job *job, const uint8_t *entry)
{
    struct state *s = &e->state;
    unsigned kind = kind_of(get32(entry));

    take_branch(e, s, entry, kind);
    if (e->filtered) /* decoders do not see all its calls */
        s->call = e->calls;
    if (!s->enabled) {
        enable(e, job);
    } else if (!wanted(e, job)) {
        if (kind < LOG_INDIRECT)
            put_ip(s, FUP); /* the address on the TIP.PGD tells this from an interrupt */
        put_ip(s, TIP_PGD);
        s->enabled = false;
    } else if (kind >= LOG_INDIRECT && e->filtered) {
        put_ip(s, TIP);
    } else if (kind >= LOG_INDIRECT) {
        put_target(e, s, job, kind, pointer_of(entry, kind));
    }
}

/* Any entry, in any state. */
static void follow(struct encoder *e, struct job *job, const uint8_t *entry)
{
    struct state *s = &e->state;
    uint32_t word = get32(entry);
    unsigned kind = kind_of(word);

    if (s->enabled)
        add_path(s, word);
    if (kind <= LOG_RETURN) {
        follow_branch(e, job, entry);
    } else if (kind == LOG_RESUME) {
        s->running = true;
        if (s->call == e->calls)
            *s->call = base_at(pointer_of(entry, kind));
        advance_time(e, get64(entry + 4));
        enable(e, job);
    } else if (kind == LOG_ROUNDS) {
        if (s->enabled)
            add_rounds(s, word);
    } else if (kind == LOG_TIME) {
        if (s->enabled && e->timed && get64(entry + 4) > e->time) {
            e->time = get64(entry + 4);
            put_time(e);
        }
    } else if (kind != LOG_BORN) {
        if (s->enabled) {
            disable(s, kind == LOG_INTERRUPT);
            advance_time(e, get64(entry + 4));
            put_time(e);
        }
        s->running = false;
        s->ip += length_of(word);
    } else if (get64(entry + 4) > e->time) {
        /* Decoders must see time pass the code's MMAP2, as a page fault would show them. */
        e->time = get64(entry + 4);
        if (s->enabled && e->timed) {
            disable(s, true);
            enable(e, job);
        }
    }
    put_tnt_batch(s);
    if (s->enabled)
        put_psb_if_due(e, job);
}

static ptrdiff_t room_for_calls(const struct encoder *e)
{
    return e->calls + e->capacity - 1 - e->state.call;
}

/* Whether this is a result, and a return follows it. */
HOT bool ends_at_once(const uint8_t *entry, const uint8_t *last_entry)
{
    uint32_t word = get32(entry), size = entry_size(word);

    return kind_of(word) == LOG_VALUES && is_result(word) && size <= last_entry - entry &&
           kind_of(get32(entry + size)) == LOG_RETURN;
}

/*
 * Takes a VALUES entry whose instruction has plainly run, and returns its size, or else 0.
 * Arguments near a PSB are left to `take_values`.
 */
HOT unsigned take_plain_values(struct encoder *e, struct state *s, struct job *job,
                               const uint8_t *entry, const uint8_t *last_entry)
{
    uint32_t word = get32(entry), size = entry_size(word);

    if (size < VALUES_HEAD || size > last_entry - entry)
        return 0;
    unsigned next = kind_of(get32(entry + size));

    if (next == LOG_FAR || (next > LOG_RETURN && !ends_at_once(entry + size, last_entry)))
        return 0;
    if (!is_result(word)) {
        put_tnt(s);
        if (e->next_psb < e->written + (s->out - job->packets) + MOST_PER_ENTRY)
            return 0;
    }
    put_values(&job->values, entry, size, e->written + (s->out - job->packets));
    return size;
}

/* A branch of a kind that is known where this is inlined. */
HOT unsigned take_usual(struct encoder *e, struct state *s, struct job *job, const uint8_t *entry,
                        unsigned kind, bool has_values)
{
    uint32_t pointer = kind == LOG_NEAR ? 0 : pointer_of(entry, kind);

    if (has_values && is_call(kind))
        set_waiting(job->values.state, pointer, false);
    add_path(s, get32(entry));
    unsigned size = take_branch(e, s, entry, kind);

    if (kind >= LOG_INDIRECT)
        put_target(e, s, job, kind, pointer);
    return size;
}

/* The hot loop: the usual branches of a thread that is all being traced, until a PSB is due. */
HOT void follow_usual(struct encoder *e, struct job *job, bool has_values)
{
    struct state s = e->state;
    const uint8_t *log = job->log, *log_end = job->log_end - LONG_SIZE;
    const uint8_t *out_end = s.out + (e->next_psb - position(e, job));

    if (out_end > job->packets_end - MOST_PER_ENTRY)
        out_end = job->packets_end - MOST_PER_ENTRY;
    if (log_end - log > (room_for_calls(e) - 2) * NEAR_CALL_SIZE)
        log_end = log + (room_for_calls(e) - 2) * NEAR_CALL_SIZE;
    if (s.out >= out_end)
        log_end = log - 1;
    while (log <= log_end) {
        uint32_t word = get32(log);
        unsigned size;

        if (LIKELY(is_kind(word, LOG_NEAR))) {
            log += take_usual(e, &s, job, log, LOG_NEAR, has_values);
            if (LIKELY(s.tnt < TNT_FULL))
                continue; /* with nothing written */
        } else if (is_kind(word, LOG_INDIRECT)) {
            log += take_usual(e, &s, job, log, LOG_INDIRECT, has_values);
        } else if (is_kind(word, LOG_RETURN)) {
            log += take_usual(e, &s, job, log, LOG_RETURN, has_values);
        } else if (is_kind(word, LOG_INDIRECT_CALL)) {
            log += take_usual(e, &s, job, log, LOG_INDIRECT_CALL, has_values);
        } else if (is_kind(word, LOG_NEAR_CALL)) {
            log += take_usual(e, &s, job, log, LOG_NEAR_CALL, has_values);
        } else if (is_kind(word, LOG_ROUNDS)) {
            add_rounds(&s, word);
            log += NEAR_SIZE;
        } else if (kind_of(word) < LOG_INDIRECT) {
            log += take_usual(e, &s, job, log, kind_of(word), has_values);
        } else if (has_values && is_kind(word, LOG_VALUES) &&
                   (size = take_plain_values(e, &s, job, log, log_end))) {
            log += size;
        } else {
            break;
        }
        put_tnt_batch(&s);
        if (UNLIKELY(s.out >= out_end))
            break;
    }
    job->log = log;
    e->state = s;
    put_psb_if_due(e, job);
}

static __attribute__((noinline)) void follow_plainly(struct encoder *e, struct job *job)
{
    follow_usual(e, job, false);
}

static __attribute__((noinline)) void follow_with_values(struct encoder *e, struct job *job)
{
    if (!holds_values(job->values.state))
        follow_usual(e, job, true);
}

/*
 * The outcomes so far are written first, so that the record can name its place in the stream. So is
 * a PSB that is nearly due, or a timestamp could bring it between the record and its instruction.
 */
static bool take_values(struct encoder *e, struct job *job, uint32_t word)
{
    unsigned size = entry_size(word);

    if (!job->values.state || size < VALUES_HEAD || size > LARGEST_VALUES)
        return false;
    if (!is_result(word) && e->state.enabled) {
        put_tnt(&e->state);
        if (e->next_psb < position(e, job) + MOST_PER_ENTRY)
            e->next_psb = 0;
        put_psb_if_due(e, job);
    }
    hold_values(&job->values, job->log, size, position(e, job), e->state.ip, e->state.enabled);
    return true;
}

ptrdiff_t encode_log(struct encoder *e, struct job *job)
{
    e->state.out = job->packets;
    e->state.call = e->calls + e->depth;
    while (job->log < job->log_end && job->packets_end - e->state.out >= 2 * MOST_PER_ENTRY &&
           room_for_calls(e) >= SPARE_CALLS) {
        if (e->state.enabled && !e->filtered && job->log_end - job->log >= 2 * LONG_SIZE)
            (job->values.state ? follow_with_values : follow_plainly)(e, job);
        if (job->log == job->log_end || job->packets_end - e->state.out < MOST_PER_ENTRY)
            break;
        if (job->log_end - job->log < NEAR_SIZE)
            return -1;
        uint8_t entry[LONG_SIZE]; /* a copy, since the program could change its log meanwhile */
        size_t left = job->log_end - job->log;

        memcpy(entry, job->log, left < sizeof entry ? left : sizeof entry);
        if (kind_of(get32(entry)) > LOG_ROUNDS || left < entry_size(get32(entry)))
            return -1;
        if (kind_of(get32(entry)) != LOG_VALUES && job->values.state)
            follow_frames(&job->values, entry);
        if (kind_of(get32(entry)) != LOG_VALUES)
            follow(e, job, entry);
        else if (!take_values(e, job, get32(entry)))
            return -1;
        job->log += entry_size(get32(entry));
    }
    while (e->state.out - job->packets >= LARGE_LOT && position(e, job) % 8)
        put(&e->state, PAD, 1);
    e->depth = e->state.call - e->calls;
    e->written += e->state.out - job->packets;
    return e->state.out - job->packets;
}
