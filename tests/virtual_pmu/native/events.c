/* Opening events, and mapping their rings. All of it runs LOCKED, except active(). */
#include "rig.h"

struct event *events;
struct ring *rings;
static pid_t owner; /* the process that opened a PT event */

/* A child of vfork() shares this memory, but must leave its parent's events alone. */
bool active(void)
{
    return owner && owner == getpid();
}

static void *allocate(size_t size)
{
    void *memory = malloc(size);

    if (!memory)
        abort();
    return memory;
}

struct event *find_event(int fd)
{
    struct event *event = events;

    while (event && event->fd != fd)
        event = event->next;
    return event;
}

/* The PMU is exclusive: a task cannot have two events that could run at once. */
static bool is_busy(int tid, int cpu)
{
    for (struct event *event = events; event; event = event->next)
        if (event->pt && event->tid == tid && (event->cpu == cpu || event->cpu < 0 || cpu < 0))
            return true;
    return false;
}

long open_event(const struct perf_event_attr *user, int tid, int cpu, int group, long flags)
{
    union {
        struct perf_event_attr attr;
        u8 bytes[PAGE];
    } copy = {.bytes = {0}};
    struct perf_event_attr *attr = &copy.attr, asked;
    struct event *event, *leader = find_event(group);
    bool pt = user->type == settings.type;
    char proc[32];
    int fd;

    memcpy(attr, user, user->size ? MIN(user->size, PAGE) : PERF_ATTR_SIZE_VER0);
    asked = *attr;
    tid = tid ? tid : gettid();
    if (pt) {
        if (settings.open_errno)
            return fail(settings.open_errno);
        if (!config_valid(attr->config))
            return fail(EINVAL);
        if (is_busy(tid, cpu))
            return fail(EBUSY);
        if (!active()) {
            start_pump();
            owner = getpid();
        }
        /* Its count is how long the hardware would have been tracing. */
        attr->type = PERF_TYPE_SOFTWARE;
        attr->config = PERF_COUNT_SW_TASK_CLOCK;
        attr->sample_period = attr->freq = 0;
    } else if (leader && leader->pt) {
        attr->aux_sample_size = 0;
    }
    if ((fd = RAW(perf_event_open, attr, tid, cpu, group, flags)) < 0)
        return -1;
    event = allocate(sizeof *event);
    *event = (struct event){events, asked, fd, .tid = tid, .cpu = cpu, .pt = pt};
    snprintf(proc, sizeof proc, "/proc/%d", tid);
    event->pid = file_number(proc, "status", "Tgid:", 10);
    RAW(ioctl, fd, PERF_EVENT_IOC_ID, &event->id);
    events = event;
    return fd;
}

void forget_event(int fd)
{
    for (struct event **link = &events, *event; (event = *link); link = &event->next) {
        if (event->fd == fd) {
            *link = event->next;
            if (event->stepper)
                STORE(*event->stepper, -1);
            free(event);
            return;
        }
    }
}

/* For the child of a fork, which has neither the kernel's rings nor the pump. */
void forget_everything(void)
{
    owner = 0;
    events = NULL;
    rings = NULL;
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* Opens a dummy event on this thread, and maps a ring of `size` bytes on it. */
struct perf_event_mmap_page *private_ring(u64 size, bool comm)
{
    struct perf_event_attr attr = {
        .type = PERF_TYPE_SOFTWARE,
        .size = sizeof attr,
        .config = PERF_COUNT_SW_DUMMY,
        .sample_type = PERF_SAMPLE_TIME,
        .sample_id_all = 1,
        .exclude_kernel = 1,
        .comm = comm,
    };
    int fd = RAW(perf_event_open, &attr, 0, -1, -1, PERF_FLAG_FD_CLOEXEC), error;
    long map = fd < 0 ? -1 : RAW(mmap, 0, PAGE + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd);

    error = errno;
    RAW(close, fd);
    errno = error;
    return map == -1 ? NULL : (void *)map;
}

long map_data(struct event *event, u64 length, int prot, int flags)
{
    struct perf_event_mmap_page *page;
    struct ring *ring;
    long real;

    if (!tsc.mult)
        calibrate();
    if ((real = RAW(mmap, 0, length, prot, flags, event->fd, 0)) == -1)
        return -1;
    page = (void *)RAW(mmap, 0, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (page == MAP_FAILED)
        abort();
    ring = allocate(sizeof *ring);
    *ring = (struct ring){rings, (void *)real, page, length - PAGE, .cpu = event->cpu};
    *page = *ring->real;
    page->lock = page->data_head = 0;
    page->cap_user_time = tsc.mult && !settings.no_tsc;
    page->cap_user_time_zero = page->cap_user_time && !event->attr.use_clockid;
    page->time_zero = tsc.zero;
    page->time_mult = tsc.mult;
    page->time_shift = tsc.shift;
    if (!rings)
        wake_pump();
    rings = event->ring = ring;
    return (long)page;
}

static int open_trace(int cpu)
{
    const char *name = settings.trace, *mark = strstr(name, "{cpu}");
    char path[PATH_MAX + 16];

    if (mark)
        snprintf(path, sizeof path, "%.*s%d%s", (int)(mark - name), name, cpu,
                 mark + strlen("{cpu}"));
    return open(mark ? path : name, O_RDONLY | O_CLOEXEC);
}

long map_aux(struct event *event, u64 length, int prot, u64 offset)
{
    struct ring *ring = event->ring;
    u64 watermark = event->attr.aux_watermark;
    long memory;

    if (!ring || ring->aux || offset != ring->page->aux_offset || offset < PAGE + ring->size ||
        length != ring->page->aux_size || length < PAGE || length & (length - 1))
        return fail(EINVAL);
    /* An unused ring of the same size makes the kernel apply its locked-memory limits. */
    if (!(ring->aux_charge = private_ring(length, false)))
        return -1;
    /* Remapping shared memory with a size of 0 gives a second view of it. */
    memory = RAW(mmap, 0, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1);
    ring->aux = (u8 *)memory;
    ring->aux_user = (u8 *)RAW(mremap, memory, 0, length, MREMAP_MAYMOVE);
    if (ring->aux_user == MAP_FAILED || mprotect(ring->aux_user, length, prot))
        abort();
    ring->aux_size = length;
    ring->overwrite = !(prot & PROT_WRITE);
    ring->watermark = watermark ? MIN(watermark, length) : length / 2;
    ring->trace_fd = open_trace(event->cpu);
    if (is_stepped(event)) /* what is there was for an earlier event */
        ring->taken = ring->due = lseek(ring->trace_fd, 0, SEEK_END);
    note("aux cpu=%d size=%lu overwrite=%d\n", event->cpu, length, ring->overwrite);
    return (long)ring->aux_user;
}

static void release_aux(struct ring *ring)
{
    note("done cpu=%d fed=%lu dropped=%lu pending=%lu\n", ring->cpu, ring->aux_head, ring->dropped,
         ring->due - MIN(ring->taken, ring->due));
    RAW(munmap, ring->aux, ring->aux_size);
    RAW(munmap, ring->aux_charge, PAGE + ring->aux_size);
    RAW(close, ring->trace_fd);
    ring->aux = NULL;
    ring->overwrite = false;
}

/* Releases our side of an AUX area or a ring that the caller is unmapping. */
void unmap(void *address)
{
    for (struct ring **link = &rings, *ring; (ring = *link); link = &ring->next) {
        if (ring->aux && (address == ring->aux_user || address == ring->page))
            release_aux(ring);
        if (address != ring->page)
            continue;
        for (struct event *event = events; event; event = event->next)
            if (event->ring == ring)
                event->ring = NULL;
        RAW(munmap, ring->real, PAGE + ring->size);
        *link = ring->next;
        free(ring);
        return;
    }
}
