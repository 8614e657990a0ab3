/* Signals, and what their handlers can see. */
#include "cases.h"
#include <sys/epoll.h>

#ifdef FEW_ROUNDS /* for single-stepping */
#define ROUNDS 20
#else
#define ROUNDS 2000
#endif

extern char __executable_start[];
static volatile int count, level, deepest;
static int channel[2];

HANDLER(counting)
{
    count++;
}

HANDLER(nesting)
{
    if (++level > deepest)
        deepest = level;
    if (level < 20)
        raise(level % 2 ? SIGUSR2 : SIGUSR1);
    level--;
}

static void nested(void)
{
    handle(SIGUSR1, nesting, SA_NODEFER);
    handle(SIGUSR2, nesting, SA_NODEFER);
    raise(SIGUSR1);
    CHECK(deepest == 20 && !level);
}

HANDLER(raising_again)
{
    if (++count < 60)
        raise(number);
}

static void chained(void) /* all of them arrive before the program goes on */
{
    sigset_t set;

    handle(SIGUSR1, raising_again, 0);
    raise(SIGUSR1);
    CHECK(count == 60);
    handle(SIGRTMIN, counting, 0);
    sigfillset(&set);
    sigprocmask(SIG_BLOCK, &set, NULL);
    for (int i = 0; i < 60; i++)
        sigqueue(getpid(), SIGRTMIN, (union sigval){0});
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    CHECK(count == 120);
}

static char other_stack[65536];

HANDLER(on_other_stack)
{
    count = (size_t)((char *)&number - other_stack) < sizeof other_stack;
}

static void alternate_stack(void)
{
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    handle(SIGUSR1, on_other_stack, SA_ONSTACK);
    raise(SIGUSR1);
    CHECK(count == 1);
}

HANDLER(ticking)
{
    count++;
    CHECK((char *)REGISTER(RIP) >= __executable_start && (uintptr_t)REGISTER(RIP) >> 32 != 0x7e80);
    churn(count, 5);
}

static void *work_through_ticks(void *unused)
{
    uint64_t expected = churn(7, ROUNDS);

    while (count < 60)
        CHECK(churn(7, ROUNDS) == expected);
    return unused;
}

static void timer_storm(void)
{
    pthread_t thread;

    handle(SIGALRM, ticking, 0);
    every(20);
    pthread_create(&thread, NULL, work_through_ticks, NULL);
    work_through_ticks(NULL);
    pthread_join(thread, NULL);
    every(0);
}

static void *flood(void *victim)
{
    while (!level)
        pthread_kill((pthread_t)victim, SIGUSR1);
    return NULL;
}

static void flood_from_a_thread(void)
{
    pthread_t thread;

    handle(SIGUSR1, ticking, 0);
    pthread_create(&thread, NULL, flood, (void *)pthread_self());
    while (count < 5)
        usleep(100);
    churn(7, 20000);
    level = 1;
    pthread_join(thread, NULL);
}

static void interrupted(void)
{
    struct timespec left;
    sigset_t set, none;

    CHECK(!pipe(channel));
    handle(SIGALRM, counting, 0);
    every(20000);
    CHECK(read(channel[0], &left, 1) == -1 && errno == EINTR);
    CHECK(nanosleep(&(struct timespec){100, 0}, &left) == -1 && errno == EINTR && left.tv_sec > 50);
    sigfillset(&set);
    sigemptyset(&none);
    sigprocmask(SIG_BLOCK, &set, NULL);
    count = 0;
    raise(SIGWINCH); /* ignored, and delivered first */
    CHECK(sigsuspend(&none) == -1 && count == 1);
    CHECK(epoll_pwait(epoll_create(1), (void *)other_stack, 1, -1, &none) == -1 && count == 2);
    sigprocmask(SIG_BLOCK, NULL, &set);
    CHECK(sigismember(&set, SIGALRM) && sigismember(&set, SIGTRAP));
    every(0);
}

HANDLER(feeding)
{
    if (++count == 3)
        CHECK(write(channel[1], "x", 1) == 1);
}

static void restarted(void)
{
    char byte;

    CHECK(!pipe(channel));
    handle(SIGALRM, feeding, SA_RESTART);
    every(10000);
    CHECK(read(channel[0], &byte, 1) == 1 && count >= 3);
    every(0);
}

static void ignored(void) /* a tracee gets even these, and they must cut nothing short */
{
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create(1);

    CHECK(!pipe(channel) && !epoll_ctl(poller, EPOLL_CTL_ADD, channel[0], &event));
    if (!fork()) {
        for (int i = 0; i < 10; i++)
            kill(getppid(), SIGWINCH), usleep(10000);
        _exit(write(channel[1], "x", 1));
    }
    CHECK(!nanosleep(&(struct timespec){0, 40000000}, NULL));
    CHECK(epoll_wait(poller, &event, 1, -1) == 1);
    wait(NULL);
}

static void *keep_mapping(void *unused)
{
    for (;;)
        munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    return unused;
}

static void ignored_among_threads(void) /* it wakes one thread, and another takes it */
{
    pthread_t thread;

    pthread_create(&thread, NULL, keep_mapping, NULL);
    for (int i = 0; i < 3; i++)
        ignored();
}

static void ignored_during_a_write(void)
{
    static char data[1 << 20];

    CHECK(!pipe(channel));
    if (!fork()) {
        close(channel[1]);
        while (read(channel[0], data, 65536) > 0)
            kill(getppid(), SIGWINCH), usleep(1000);
        _exit(0);
    }
    CHECK(write(channel[1], data, sizeof data) == sizeof data);
    close(channel[1]);
    wait(NULL);
}

extern char faulting[], recovered[], dividing[], undefined[];
static char *expected_rip, *expected_address, *continuation;

HANDLER(redirecting)
{
    CHECK((char *)REGISTER(RIP) == expected_rip && info->si_addr == expected_address);
    CHECK(REGISTER(RSI) == 5 && REGISTER(RCX) == 0);
    REGISTER(RIP) = (greg_t)continuation;
    REGISTER(RAX) = 42;
}

static void edited_context(void)
{
    static const int constant = 1;
    extern char after_dividing[], after_undefined[];
    long result;

    handle(SIGSEGV, redirecting, 0);
    handle(SIGFPE, redirecting, 0);
    handle(SIGILL, redirecting, 0);
    expected_rip = faulting, expected_address = (char *)&constant, continuation = recovered;
    __asm__ volatile("faulting: movl $2, %1; ud2; recovered:"
                     : "=a"(result)
                     : "m"(constant), "S"(5L), "c"(0L)
                     : "memory");
    CHECK(result == 42);
    expected_rip = expected_address = dividing, continuation = after_dividing;
    __asm__ volatile("nop; dividing: div %%ecx; after_dividing:"
                     : "=a"(result)
                     : "S"(5L), "c"(0L)
                     : "rdx", "memory");
    CHECK(result == 42);
    expected_rip = expected_address = undefined, continuation = after_undefined;
    __asm__ volatile("nop; undefined: ud1 %%eax, %%eax; after_undefined:"
                     : "=a"(result)
                     : "S"(5L), "c"(0L)
                     : "memory");
    CHECK(result == 42);
}

HANDLER(at_breakpoint)
{
    count += info->si_code == SI_KERNEL && ((unsigned char *)REGISTER(RIP))[-1] == 0xcc;
}

static void own_breakpoints(void)
{
    sigset_t set, before;

    handle(SIGTRAP, at_breakpoint, 0);
    __asm__ volatile("int3; int3");
    sigfillset(&set);
    sigprocmask(SIG_BLOCK, &set, NULL);
    churn(3, 30); /* new code while SIGTRAP is blocked must leave its handler alone */
    sigprocmask(SIG_UNBLOCK, &set, &before);
    CHECK(sigismember(&before, SIGTRAP));
    __asm__ volatile("int3");
    CHECK(count == 3);
}

static void pending_sigtrap(void) /* while an instruction is stepped */
{
    sigset_t set;

    handle(SIGTRAP, counting, 0);
    sigfillset(&set);
    sigprocmask(SIG_BLOCK, &set, NULL);
    syscall(SYS_tkill, gettid(), SIGTRAP);
    __asm__ volatile("pushf; popf");
    CHECK(!count);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    CHECK(count == 1);
}

static void ignored_sigtrap(void)
{
    signal(SIGTRAP, SIG_IGN);
    churn(3, 30);
    raise(SIGTRAP);
    CHECK(signal(SIGTRAP, SIG_DFL) == SIG_IGN);
}

static void own_trap_flag(void)
{
    handle(SIGTRAP, counting, 0);
    __asm__ volatile("pushf; orw $0x100, (%%rsp); popf; nop; nop; jmp 1f; 1:"
                     "pushf; andw $~0x100, (%%rsp); popf"
                     :
                     :
                     : "memory");
    CHECK(count == 6);
}

static void translators_signal(void) /* the one that the translator stops threads with */
{
    sigset_t set;

    handle(SIGSTKFLT, counting, 0);
    sigemptyset(&set);
    sigaddset(&set, SIGSTKFLT);
    sigprocmask(SIG_BLOCK, &set, NULL);
    raise(SIGSTKFLT);
    churn(3, 30);
    kill(getpid(), 0);
    CHECK(!count);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    CHECK(count == 1);
}

static void job_control(void)
{
    volatile long *progress =
        mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();

    while (!child)
        *progress += 1 + (churn(1, 100) & 1), usleep(10);
    for (int i = 0; i < 5; i++) {
        long before = *progress;

        while (*progress == before)
            usleep(100);
        kill(child, SIGSTOP);
        CHECK(WIFSTOPPED(status_of(child)));
        before = *progress;
        usleep(5000);
        CHECK(*progress == before);
        kill(child, SIGCONT);
    }
    kill(child, SIGTERM);
    CHECK(status_of(child) == SIGTERM);
}

MAIN(CASE(nested), CASE(chained), CASE(alternate_stack), CASE(timer_storm), CASE(interrupted),
     CASE(flood_from_a_thread), CASE(restarted), CASE(ignored), CASE(edited_context),
     CASE(own_breakpoints), CASE(ignored_sigtrap), CASE(own_trap_flag), CASE(translators_signal),
     CASE(job_control), CASE(pending_sigtrap), CASE(ignored_among_threads),
     CASE(ignored_during_a_write))
