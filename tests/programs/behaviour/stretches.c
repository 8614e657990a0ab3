/* Long stretches with no system call. */
#include "cases.h"
#include <time.h>

static volatile long sink;

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((noipa)) static void branching(void)
{
    for (long i = 0; i < 1000000; i++)
        sink++;
}

/* Too few branches to fill a log. */
__attribute__((noipa)) static void copying(void)
{
    static char from[1 << 20], to[sizeof from];

    for (double end = now() + 0.2; now() < end;) {
        char *source = from, *destination = to;
        long size = sizeof from;

        __asm__ volatile("rep movsb" : "+S"(source), "+D"(destination), "+c"(size) : : "memory");
    }
}

static void between_calls(void)
{
    getppid();
    branching();
    copying();
    getuid();
}

MAIN(CASE(between_calls))
