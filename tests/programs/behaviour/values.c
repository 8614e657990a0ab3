/* Prints a line of JSON for each call of a function: its thread, name, arguments and result. */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define KEPT __attribute__((noipa))
#define SAY(name, arguments, result, ...) \
    printf("[%d, \"" name "\", [" arguments "], " result "]\n", gettid(), __VA_ARGS__)

struct pair {
    long whole;
    double part;
};

struct large {
    char text[20];
    long last;
};

enum colour { RED = -1, GREEN = 7 };

static jmp_buf back;
static long rounds = 3;

KEPT long square(long n)
{
    return n * n;
}

KEPT double mixed(signed char a, float b, unsigned short c, double d, bool e, enum colour f,
                  const char *g, void *h, int i, unsigned long j)
{
    return a + b + c + d + e + f + i;
}

KEPT float halve(float x)
{
    return x / 2;
}

KEPT struct large after_structures(struct pair a, int b, struct large c, double d, long e, long f,
                                   long g, long h)
{
    return c;
}

KEPT const char *skip(const char *text, int count)
{
    return text + count;
}

static void types(void)
{
    SAY("mixed", "-3, 1.5, 65535, -2.25, true, -1, \"text\", 4096, -9, 18446744073709551615",
        "%.17g", mixed(-3, 1.5, 65535, -2.25, true, RED, "text", (void *)4096, -9, -1));
    SAY("halve", "5.0", "%.17g", halve(5));
    SAY("skip", "\"a key\", 2", "\"%s\"", skip("a key", 2));
    SAY("square", "-7", "%ld", square(-7));
    after_structures((struct pair){1, 2}, 3, (struct large){"", 4}, 5, 6, 7, 8, 9);
    SAY("after_structures", "null, 3, null, 5.0, 6, 7, 8, 9", "%s", "null");
}

KEPT long fibonacci(int n)
{
    long result = n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);

    SAY("fibonacci", "%d", "%ld", n, result);
    return result;
}

static void *recursion(void *depth)
{
    fibonacci((long)depth);
    return NULL;
}

static void threads(void)
{
    pthread_t others[3];

    for (long i = 0; i < 3; i++)
        pthread_create(&others[i], NULL, recursion, (void *)(3 + i));
    for (int i = 0; i < 3; i++)
        pthread_join(others[i], NULL);
}

KEPT long by_jump(long n)
{
    return square(n + 1);
}

KEPT long by_library(const char *text)
{
    return strtol(text, NULL, 10);
}

/* Its loop goes back to its first instruction. */
long count_down(long n);
__asm__(".globl count_down; .type count_down, @function; count_down: dec %rdi; jg count_down;"
        "lea 40(%rdi), %rax; ret; .size count_down, . - count_down");

static void tail_calls(void)
{
    for (long i = 1; i <= rounds; i++) {
        long result = by_jump(i);

        SAY("by_jump", "%ld", "%ld", i, result);
        SAY("square", "%ld", "%ld", i + 1, result);
        SAY("by_library", "\"12\"", "%ld", by_library("12"));
        SAY("count_down", "%ld", "%ld", i, count_down(i));
    }
}

KEPT long leaves_if_odd(long n)
{
    if (n % 2)
        longjmp(back, 1);
    return n + 100;
}

KEPT long unwatched(long n)
{
    return -n;
}

/* All are called from one place, so each has the frame of one that never returned. */
static void long_jumps(void)
{
    static long (*volatile functions[])(long) = {leaves_if_odd, leaves_if_odd, leaves_if_odd,
                                                 leaves_if_odd, unwatched,     leaves_if_odd,
                                                 square};

    for (volatile long i = 0; i < 7; i++) {
        if (setjmp(back)) {
            SAY("leaves_if_odd", "%ld", "null", i);
            continue;
        }
        long result = functions[i](i);

        if (functions[i] == square)
            SAY("square", "%ld", "%ld", i, result);
        else if (functions[i] != unwatched)
            SAY("leaves_if_odd", "%ld", "%ld", i, result);
    }
}

static volatile long handled;

static void on_alarm(int number)
{
    handled += square(-1);
    if (handled >= rounds)
        signal(SIGALRM, SIG_IGN);
}

static void signals(void)
{
    struct itimerval often = {{0, 50}, {0, 50}}, never = {0};
    long i = 0;

    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &often, NULL);
    for (; i < 3000; i++)
        square(i);
    setitimer(ITIMER_REAL, &never, NULL);
    printf("%ld %ld\n", i, handled);
}

static void on_fault(int number)
{
    _exit(9);
}

static void bad_pointers(void)
{
    char *pages = mmap((void *)0x10000000, 3 * 4096, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    struct sigaction action;
    sigset_t blocked;

    signal(SIGSEGV, on_fault);
    sigfillset(&blocked);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    memset(pages, 'x', 2 * 4096);
    mprotect(pages + 2 * 4096, 4096, PROT_NONE);
    const char *bad[] = {NULL, (char *)1, (char *)-1, (char *)(1ul << 60), pages + 2 * 4096};

    for (int i = 0; i < 5; i++)
        SAY("skip", "%lu, 0", "%lu", (long)bad[i], (long)skip(bad[i], 0));
    SAY("skip", "\"%.255s\", 4193", "\"%.3s\"", pages, skip(pages + 3996, 4193));
    munmap(pages, 2 * 4096);
    SAY("skip", "%lu, 0", "%lu", (long)pages, (long)skip(pages, 0));
    sigaction(SIGSEGV, NULL, &action);
    sigprocmask(SIG_SETMASK, NULL, &blocked);
    if (action.sa_handler != on_fault || !sigismember(&blocked, SIGSEGV))
        exit(1);
}

/* Strings are copied by words where they can be. */
static void lengths(void)
{
    static char pages[2 * 4096] __attribute__((aligned(4096)));

    for (int length = 0; length < 260; length += length == 17 ? 229 : 1)
        for (int start = 4096 - 18; start <= 4096; start++) {
            for (int i = 0; i < 300; i++)
                pages[start + i] = i == length ? 0 : 'a' + (start + i) % 26;
            SAY("skip", "\"%.255s\", 0", "\"%.255s\"", pages + start, skip(pages + start, 0));
        }
}

static volatile int stage;

static void *unmap(void *page)
{
    while (stage != 1)
        usleep(1000);
    munmap(page, 4096);
    stage = 2;
    return NULL;
}

/* This thread makes no system call between the two calls, so it has no cause to doubt the page. */
static void unmapped_by_another(void)
{
    char *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_t other;

    signal(SIGSEGV, on_fault);
    pthread_create(&other, NULL, unmap, page);
    for (int round = 0; round < 4; round++) { /* the first ones get the code translated */
        skip(page, 0);
        if (round == 2)
            stage = 1;
        while (stage == 1)
            __builtin_ia32_pause();
    }
    pthread_join(other, NULL);
}

static ucontext_t first, second;

KEPT long yields(long n, ucontext_t *from, ucontext_t *to)
{
    swapcontext(from, to);
    return n + 1;
}

static void coroutine(void)
{
    SAY("yields", "2, %lu, %lu", "%ld", (long)&second, (long)&first, yields(2, &second, &first));
}

static void contexts(void)
{
    static char stack[65536];

    getcontext(&second);
    second.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    second.uc_link = &first;
    makecontext(&second, coroutine, 0);
    SAY("yields", "1, %lu, %lu", "%ld", (long)&first, (long)&second, yields(1, &first, &second));
    swapcontext(&first, &second);
}

static void many(bool with_strings)
{
    for (long i = 0; i < rounds; i++)
        with_strings ? (void)skip("/usr/share/a/file/name", i % 8) : (void)square(i);
}

int main(int argc, char **argv)
{
    if (argc > 2)
        rounds = atol(argv[2]);
#define CASE(name, call)        \
    if (!strcmp(argv[1], name)) \
    call
    CASE("types", types());
    CASE("recursion", recursion((void *)5));
    CASE("threads", threads());
    CASE("tail_calls", tail_calls());
    CASE("long_jumps", long_jumps());
    CASE("signals", signals());
    CASE("bad_pointers", bad_pointers());
    CASE("lengths", lengths());
    CASE("unmapped", unmapped_by_another());
    CASE("contexts", contexts());
    CASE("numbers", many(false));
    CASE("strings", many(true));
    CASE("text", skip(argv[2], 0));
    return 0;
}
