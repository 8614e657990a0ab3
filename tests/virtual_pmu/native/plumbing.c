/* System calls that avoid the hooks, the lock, the log and the settings. */
#include "rig.h"

struct settings settings = {.type = -1};
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

long fail(int error)
{
    errno = error;
    return -1;
}

long raw_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    long result;

    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return result < 0 && result > -4096 ? fail(-result) : result;
}

/* Signals stay blocked under the lock: perf calls ioctl() from a handler. */
sigset_t lock(void)
{
    sigset_t all, mask;

    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &mask);
    pthread_mutex_lock(&mutex);
    return mask;
}

void unlock(sigset_t *mask)
{
    int saved = errno;

    pthread_mutex_unlock(&mutex);
    pthread_sigmask(SIG_SETMASK, mask, NULL);
    errno = saved;
}

/* Appends a line to the log. */
void note(const char *format, ...)
{
    int saved = errno, fd;
    char path[PATH_MAX + 8];
    va_list arguments;

    snprintf(path, sizeof path, "%s/log", settings.state);
    if ((fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC)) >= 0) {
        va_start(arguments, format);
        vdprintf(fd, format, arguments);
        va_end(arguments);
        RAW(close, fd);
    }
    errno = saved;
}

/* The number after `key` in a small text file, or -1. */
long file_number(const char *folder, const char *name, const char *key, int base)
{
    char path[PATH_MAX + 64], text[512] = "", *at;
    int fd;

    snprintf(path, sizeof path, "%s/%s", folder, name);
    if ((fd = open(path, O_RDONLY | O_CLOEXEC)) < 0)
        return -1;
    RAW(read, fd, text, sizeof text - 1);
    RAW(close, fd);
    return (at = strstr(text, key)) ? strtol(at + strlen(key), NULL, base) : -1;
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value ? value : "";
}

__attribute__((constructor)) static void read_settings(void)
{
    snprintf(settings.pmu, PATH_MAX, "%s/bus/event_source/devices/intel_pt",
             variable("SYSFS_PATH"));
    snprintf(settings.trace, PATH_MAX, "%s", variable("VPMU_TRACE"));
    snprintf(settings.state, PATH_MAX, "%s", variable("VPMU_STATE"));
    settings.type = file_number(settings.pmu, "type", "", 10);
    settings.rate = atol(variable("VPMU_RATE"));
    settings.loop = atol(variable("VPMU_LOOP"));
    settings.lossy = atol(variable("VPMU_LOSSY"));
    settings.no_tsc = atol(variable("VPMU_NO_TSC"));
    settings.before_6_12 = atol(variable("VPMU_BEFORE_6_12"));
    settings.before_5_13 = atol(variable("VPMU_BEFORE_5_13"));
    settings.executes = atol(variable("VPMU_EXECUTES"));
    settings.open_errno = atol(variable("VPMU_OPEN_ERRNO"));
}
