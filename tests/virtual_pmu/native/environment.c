/* Keeps the rig out of the traced program. */
#include "rig.h"

#define OUTER "VPMU_OUTER_"

static bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

/* Copies `from` to `to` without the rig's variables, and with the values that they replaced. */
static void strip(char *const *from, char **to)
{
    bool has_rig = false;

    for (char *const *entry = from; *entry; entry++)
        has_rig |= starts_with(*entry, "VPMU_");
    for (char *entry; (entry = *from); from++) {
        if (starts_with(entry, OUTER))
            *to++ = entry + strlen(OUTER);
        else if (!has_rig || !(starts_with(entry, "VPMU_") || starts_with(entry, "LD_PRELOAD=") ||
                               starts_with(entry, "SYSFS_PATH=")))
            *to++ = entry;
    }
    *to = NULL;
}

/* ptcap seizes its target with ptrace before it lets it exec. */
HOOK int execve(const char *path, char *const argv[], char *const envp[])
{
    size_t count = 0;

    if (!envp || file_number("/proc/self", "status", "TracerPid:", 10) <= 0)
        return RAW(execve, path, argv, envp);
    while (envp[count])
        count++;
    char *stripped[count + 1];

    strip(envp, stripped);
    return RAW(execve, path, argv, stripped);
}

/* perf's only child is the program that it traces. */
static void after_fork(void)
{
    forget_everything();
    if (starts_with(program_invocation_short_name, "perf"))
        strip(environ, environ);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork);
}
