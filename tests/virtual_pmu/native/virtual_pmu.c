/* The calls that the rig takes over from the C library. */
#include "rig.h"

#include <dlfcn.h>
#include <poll.h>
#include <sys/ioctl.h>

HOOK long syscall(long number, ...)
{
    const struct perf_event_attr *attr;
    long given[6], result;
    va_list arguments;

    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        given[i] = va_arg(arguments, long);
    va_end(arguments);
    attr = (void *)given[0];
    if (number == SYS_perf_event_open && attr &&
        ((settings.before_6_12 && attr->inherit && attr->sample_type & PERF_SAMPLE_READ) ||
         (settings.before_5_13 && attr->remove_on_exec))) {
        errno = EINVAL;
        return -1;
    }
    if (number != SYS_perf_event_open || !attr || !(active() || attr->type == settings.type))
        return raw_syscall(number, given[0], given[1], given[2], given[3], given[4], given[5]);

    LOCKED;
    result = open_event(attr, given[1], given[2], given[3], given[4]);
    if (attr->type == settings.type)
        note("open config=%#llx tid=%d cpu=%d inherit=%d kernel=%d errno=%d\n", attr->config,
             (int)given[1], (int)given[2], attr->inherit, !attr->exclude_kernel,
             result < 0 ? errno : 0);
    return result;
}

HOOK void *mmap(void *address, size_t length, int prot, int flags, int fd, off_t offset)
{
    if (fd >= 0 && active()) {
        LOCKED;
        struct event *event = find_event(fd);

        if (event && event->pt && offset)
            return (void *)map_aux(event, length, prot, offset);
        if (event && !offset && !event->ring && prot & PROT_WRITE)
            return (void *)map_data(event, length, prot, flags);
    }
    return (void *)RAW(mmap, address, length, prot, flags, fd, offset);
}

HOOK void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

HOOK int munmap(void *address, size_t length)
{
    if (active()) {
        LOCKED;
        unmap(address);
    }
    return RAW(munmap, address, length);
}

HOOK int close(int fd)
{
    if (active()) {
        LOCKED;
        forget_event(fd);
    }
    return RAW(close, fd);
}

HOOK int ioctl(int fd, unsigned long request, ...)
{
    struct event *event, *output;
    long argument, result;
    va_list arguments;

    va_start(arguments, request);
    argument = va_arg(arguments, long);
    va_end(arguments);
    if (_IOC_TYPE(request) != _IOC_TYPE(PERF_EVENT_IOC_ENABLE) || !active())
        return RAW(ioctl, fd, request, argument);

    LOCKED;
    event = find_event(fd);
    if (event && event->pt && (u32)request == PERF_EVENT_IOC_SET_FILTER) {
        int error = filter_error(event, (char *)argument);

        note("filter cpu=%d errno=%d text=%s\n", event->cpu, error, (char *)argument);
        return error ? fail(error) : 0;
    }
    if ((result = RAW(ioctl, fd, request, argument)) || !event)
        return result;
    if (request == PERF_EVENT_IOC_SET_OUTPUT)
        event->ring = (output = find_event(argument)) ? output->ring : NULL;
    else if (request == PERF_EVENT_IOC_ENABLE)
        on_enable(event);
    else if (request == PERF_EVENT_IOC_DISABLE)
        on_disable(event);
    return 0;
}

static bool watches_a_ring(const struct pollfd *fds, nfds_t count)
{
    LOCKED;
    for (nfds_t i = 0; i < count; i++)
        if (find_event(fds[i].fd))
            return true;
    return false;
}

/* Adds the wake-ups that the PT driver would give, and returns how many more are ready. */
static int add_wakeups(struct pollfd *fds, nfds_t count)
{
    int woken = 0;

    LOCKED;
    pump();
    for (nfds_t i = 0; i < count; i++) {
        struct event *event = fds[i].events & POLLIN ? find_event(fds[i].fd) : NULL;

        if (event && event->ring && event->ring->wake) {
            event->ring->wake = false;
            woken += !fds[i].revents;
            fds[i].revents |= POLLIN;
        }
    }
    return woken;
}

/* Waits a tick at a time. Signals get in only inside ppoll, so that none misses its EINTR. */
HOOK int poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
    sigset_t all, mask;
    int ready;

    if (!active() || !watches_a_ring(fds, count))
        return RAW(poll, fds, count, timeout_ms);
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &mask);
    do {
        struct timespec tick = {0, timeout_ms ? TICK_NS : 0};

        if ((ready = RAW(ppoll, fds, count, &tick, &mask, _NSIG / 8)) >= 0)
            ready += add_wakeups(fds, count);
    } while (!ready && (timeout_ms < 0 || --timeout_ms > 0));
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    return ready;
}

/* Once told that its child has gone, perf expects every record to be in the ring. */
static sighandler_t sigchld_handler;

static void pump_then_handle(int number)
{
    if (active()) {
        LOCKED;
        pump();
    }
    sigchld_handler(number);
}

HOOK sighandler_t signal(int number, sighandler_t handler)
{
    sighandler_t (*next)(int, sighandler_t) = dlsym(RTLD_NEXT, "signal");
    sighandler_t wrapped = sigchld_handler, previous;

    if (number == SIGCHLD && handler != SIG_DFL && handler != SIG_IGN) {
        sigchld_handler = handler;
        handler = pump_then_handle;
    }
    previous = next(number, handler);
    return previous == pump_then_handle ? wrapped : previous;
}

/*
 * perf takes its PT path only if CPUID names Intel. The instruction cannot be hooked, but the
 * call that formats its result can.
 */
HOOK int __vsnprintf_chk(char *text, size_t size, int flag, size_t capacity, const char *format,
                         va_list arguments)
{
    static int (*next)(char *, size_t, int, size_t, const char *, va_list);

    if (settings.type >= 0 && !strcmp(format, "%s,%u,%u,%u$"))
        return snprintf(text, size, "GenuineIntel,6,78,3$");
    if (!next)
        next = dlsym(RTLD_NEXT, "__vsnprintf_chk");
    return next(text, size, flag, capacity, format, arguments);
}

HOOK int vsnprintf(char *text, size_t size, const char *format, va_list arguments)
{
    return __vsnprintf_chk(text, size, 0, size, format, arguments);
}
