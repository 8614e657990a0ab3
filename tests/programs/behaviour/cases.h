/* A program of several cases runs the one that its argument names. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition)   \
    ((condition) ? (void)0 \
                 : (printf("line %d: %s\n", __LINE__, #condition), fflush(stdout), _exit(1)))

struct test_case {
    const char *name;
    void (*run)(void);
};

static char **arguments;

#define CASE(name) {#name, name}
#define MAIN(...)                                                             \
    int main(int argc, char **argv)                                           \
    {                                                                         \
        static const struct test_case cases[] = {__VA_ARGS__};                \
        arguments = argv;                                                     \
        for (size_t i = 0; argc > 1 && i < sizeof cases / sizeof *cases; i++) \
            if (!strcmp(argv[1], cases[i].name)) {                            \
                cases[i].run();                                               \
                puts("ok");                                                   \
                return 0;                                                     \
            }                                                                 \
        return 2;                                                             \
    }

static inline void handle(int number, void (*handler)(int, siginfo_t *, void *), int flags)
{
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};

    CHECK(!sigaction(number, &action, NULL));
}
#define HANDLER(name)                                                                             \
    static void name(__attribute__((unused)) int number, __attribute__((unused)) siginfo_t *info, \
                     __attribute__((unused)) void *context)
#define REGISTER(name) (((ucontext_t *)context)->uc_mcontext.gregs[REG_##name])

static inline void every(long microseconds)
{
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};

    CHECK(!setitimer(ITIMER_REAL, &timer, NULL));
}

static inline int status_of(pid_t child)
{
    int status;

    CHECK(waitpid(child, &status, WUNTRACED) == child);
    return status;
}

__attribute__((noipa, unused)) static uint64_t mix(uint64_t value)
{
    return value & 1 ? value * 0x9e3779b97f4a7c15 + 1 : value >> 1 ^ 0x5555;
}

static inline uint64_t churn(uint64_t value, long rounds)
{
    uint64_t (*volatile indirect)(uint64_t) = mix;

    while (rounds--)
        value = rounds % 3 ? mix(value) : indirect(value + rounds);
    return value;
}
