/* Moves the kernel's records and the trace into the caller's rings. All of it runs LOCKED. */
#include "rig.h"

#include <time.h>
#include <x86intrin.h>

#define CHUNK 65536UL
#define OWN_RECORD 128 /* room for any record that the rig adds */

static u64 pump_tsc; /* when the last pump began */
static pthread_cond_t has_rings;

static void ring_write(u8 *base, u64 size, u64 at, const u8 *from, u64 count)
{
    for (u64 part; count; at += part, from += part, count -= part)
        memcpy(base + at % size, from, part = MIN(count, size - at % size));
}

static void ring_read(const u8 *base, u64 size, u64 at, u8 *to, u64 count)
{
    for (u64 part; count; at += part, to += part, count -= part)
        memcpy(to, base + at % size, part = MIN(count, size - at % size));
}

static bool has_room(struct ring *ring, u64 count)
{
    if (ring->head - LOAD(ring->page->data_tail) + count < ring->size)
        return true;
    ring->wake = true;
    return false;
}

static bool put_record(struct ring *ring, const struct perf_event_header *record)
{
    if (!has_room(ring, record->size))
        return false;
    ring_write((u8 *)ring->page + PAGE, ring->size, ring->head, (const u8 *)record, record->size);
    ring->head += record->size;
    return true;
}

/* In overwrite mode the driver publishes an offset into the AUX area, not a total. */
static u64 visible_aux_head(const struct ring *ring)
{
    return ring->overwrite ? ring->aux_head % ring->aux_size : ring->aux_head;
}

/* Creates `fed.CPU` once the whole file has gone into the AUX area, or been dropped. */
static void mark_if_fed(struct ring *ring)
{
    char path[PATH_MAX + 24];
    struct stat trace;

    if (ring->marked || !ring->taken || fstat(ring->trace_fd, &trace) ||
        ring->taken < (u64)trace.st_size)
        return;
    snprintf(path, sizeof path, "%s/fed.%d", settings.state, ring->cpu);
    RAW(close, open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    ring->marked = true;
}

static void publish(struct ring *ring)
{
    STORE(ring->page->aux_head, visible_aux_head(ring));
    STORE(ring->page->data_head, ring->head);
    if (ring->aux)
        mark_if_fed(ring);
}

static u64 task_word(const struct event *event)
{
    return event->tid == -1 ? 0 : (u64)event->tid << 32 | (u32)event->pid;
}

/* Writes a record of `count` words, followed by the event's sample_id fields. */
static bool inject(struct event *event, u32 type, const u64 *body, int count, u64 cycles)
{
    struct {
        struct perf_event_header header;
        u64 words[9];
    } record = {.header.type = type};
    u64 fields = event->attr.sample_id_all ? event->attr.sample_type : 0;
    u64 time = tsc_to_ns(cycles);
    struct timespec now;

    if (event->attr.use_clockid && !clock_gettime(event->attr.clockid, &now))
        time += now.tv_sec * 1000000000ULL + now.tv_nsec - tsc_to_ns(__rdtsc());
    memcpy(record.words, body, count * 8);
    if (fields & PERF_SAMPLE_TID)
        record.words[count++] = task_word(event);
    if (fields & PERF_SAMPLE_TIME)
        record.words[count++] = time;
    if (fields & PERF_SAMPLE_ID)
        record.words[count++] = event->id;
    if (fields & PERF_SAMPLE_STREAM_ID)
        record.words[count++] = event->id;
    if (fields & PERF_SAMPLE_CPU)
        record.words[count++] = event->cpu < 0 ? 0 : event->cpu;
    if (fields & PERF_SAMPLE_IDENTIFIER)
        record.words[count++] = event->id;
    record.header.size = sizeof record.header + count * 8;
    return put_record(event->ring, &record.header);
}

static void inject_aux(struct event *event, u64 offset, u64 size, u64 flags)
{
    inject(event, PERF_RECORD_AUX, (u64[]){offset, size, flags}, 3, pump_tsc);
}

/* Moves the bytes that are due from the trace file to the AUX area. */
static void feed(struct event *event, bool ran)
{
    static u8 buffer[CHUNK + LONGEST_PACKET];
    struct ring *ring = event->ring;
    struct stat trace;

    if (fstat(ring->trace_fd, &trace) || !trace.st_size)
        return;
    if (ran) {
        u64 at_rate = (unsigned __int128)ring->ran_ns * settings.rate / 1000000;

        ring->due = settings.rate ? at_rate : UINT64_MAX;
        if (!settings.loop)
            ring->due = MIN(ring->due, (u64)trace.st_size);
    }
    while (ring->taken < ring->due && has_room(ring, OWN_RECORD)) {
        u64 head = ring->aux_head, used = head - LOAD(ring->page->aux_tail);
        u64 want = MIN(ring->due - ring->taken, MIN(CHUNK, ring->watermark + LONGEST_PACKET));
        u64 space = ring->aux_size - 1 - MIN(used, ring->aux_size - 1);
        u64 room = ring->overwrite || ring->stopped ? want : space;
        u64 count = read_packets(ring->trace_fd, ring->taken % trace.st_size, buffer,
                                 MIN(want, room), trace.st_size);
        bool truncated = room < want && settings.lossy;

        ring->wake |= room < want;
        if (!count && !truncated)
            break;
        ring->taken += count;
        if (ring->stopped) {
            ring->dropped += count;
            continue;
        }
        ring_write(ring->aux, ring->aux_size, head, buffer, count);
        ring->aux_head += count;
        if (ring->overwrite)
            continue;
        inject_aux(event, head, count, truncated ? PERF_AUX_FLAG_TRUNCATED : 0);
        ring->wake |= head / ring->watermark != ring->aux_head / ring->watermark;
        ring->stopped = truncated;
    }
}

/* A sample that asked for AUX data ends in a size of zero: fill it in. */
static void add_aux_sample(struct ring *ring, struct perf_event_header *sample)
{
    const u64 needed = PERF_SAMPLE_AUX | PERF_SAMPLE_IDENTIFIER;
    u8 *end = (u8 *)sample + sample->size;

    for (struct event *event = events; event; event = event->next) {
        u64 asked = MIN(event->attr.aux_sample_size + 7UL, ring->aux_size);
        u64 count = MIN(asked, 65535UL - sample->size) & ~7UL;

        if (count && (event->attr.sample_type & needed) == needed &&
            !memcmp(sample + 1, &event->id, 8)) {
            memcpy(end - 8, &count, 8);
            ring_read(ring->aux, ring->aux_size, ring->aux_head - count, end, count);
            sample->size += count;
            return;
        }
    }
}

static void copy_sideband(struct ring *ring)
{
    static union {
        struct perf_event_header header;
        u8 bytes[65536];
    } record;
    u8 *data = (u8 *)ring->real + PAGE;

    for (u64 tail; (tail = ring->real->data_tail) < ring->real_head;) {
        ring_read(data, ring->size, tail, record.bytes, sizeof record.header);
        ring_read(data, ring->size, tail, record.bytes, record.header.size);
        tail += record.header.size;
        if (record.header.type == PERF_RECORD_SAMPLE && ring->overwrite)
            add_aux_sample(ring, &record.header);
        if (!has_room(ring, record.header.size + 2 * OWN_RECORD))
            break;
        put_record(ring, &record.header);
        STORE(ring->real->data_tail, tail);
    }
}

/* The count of the software event that stands in for a PT event, or 0. */
static u64 time_traced(const struct event *event)
{
    u64 format = event->attr.read_format, values[64];

    if (RAW(read, event->fd, values, sizeof values) <= 0)
        return 0;
    /* A group's first value follows the number of members and the times. */
    return values[format & PERF_FORMAT_GROUP ? 1 + __builtin_popcount(format & 3) : 0];
}

static void pump_ring(struct ring *ring, u64 previous_tsc)
{
    struct event *source = NULL;
    u64 ran_before = ring->ran_ns;

    for (struct event *event = events; event && ring->aux; event = event->next) {
        u64 ns, task = task_word(event);

        if (!event->pt || event->ring != ring || !(ns = time_traced(event)))
            continue;
        if (!event->ran_ns && !inject(event, PERF_RECORD_ITRACE_START, &task, 1, previous_tsc))
            continue;
        if (!source || ns > event->ran_ns)
            source = event;
        if (ns > event->ran_ns)
            ring->ran_ns += ns - event->ran_ns;
        event->ran_ns = ns;
    }
    if (source && ring->overwrite) /* before the samples that quote it */
        feed(source, ring->ran_ns > ran_before);
    copy_sideband(ring);
    if (source && !ring->overwrite)
        feed(source, ring->ran_ns > ran_before);
}

void pump(void)
{
    int saved = errno;
    u64 previous_tsc = pump_tsc;

    /* Cut and publish all rings together, or perf's rounds would be out of order. */
    pump_tsc = __rdtsc();
    for (struct ring *ring = rings; ring; ring = ring->next)
        ring->real_head = LOAD(ring->real->data_head);
    for (struct ring *ring = rings; ring; ring = ring->next)
        pump_ring(ring, previous_tsc);
    for (struct ring *ring = rings; ring; ring = ring->next)
        publish(ring);
    errno = saved;
}

static bool feeds_a_ring(const struct event *event)
{
    return event->pt && event->ring && event->ring->aux;
}

/* perf enables the event again after each read, which ends a truncation. */
void on_enable(struct event *event)
{
    if (!feeds_a_ring(event))
        return;
    if (is_stepped(event) && !event->stepper)
        start_stepping(event);
    if (event->ring->stopped)
        note("restart cpu=%d\n", event->ring->cpu);
    event->ring->stopped = false;
    feed(event, false);
    publish(event->ring);
}

void on_disable(struct event *event)
{
    struct ring *ring = event->ring;

    pump();
    if (feeds_a_ring(event) && ring->overwrite && event->ran_ns) {
        inject_aux(event, visible_aux_head(ring), ring->aux_size, PERF_AUX_FLAG_OVERWRITE);
        publish(ring);
    }
}

static void *pump_every_tick(void *unused)
{
    for (;;) {
        usleep(TICK_NS / 1000);
        LOCKED;
        while (!rings)
            pthread_cond_wait(&has_rings, &mutex);
        pump();
    }
    return unused;
}

/* The thread inherits the lock's signal mask, so it never takes one of the program's signals. */
void start_pump(void)
{
    pthread_t thread;

    pthread_cond_init(&has_rings, NULL);
    if (pthread_create(&thread, NULL, pump_every_tick, NULL))
        abort();
}

/* Call when the first ring is about to appear. */
void wake_pump(void)
{
    pump_tsc = __rdtsc();
    pthread_cond_signal(&has_rings);
}
