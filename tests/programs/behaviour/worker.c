/* A program to attach to and to trigger on. Its threads check their own results. */
#include "cases.h"
#include <sys/epoll.h>

static volatile int ending;

int patched(void);
__asm__(".pushsection .text; patched: mov $0, %eax; ret; .popsection");

__attribute__((noipa)) int callee(int n)
{
    return mix(n);
}

__attribute__((noipa)) int loop(int rounds)
{
    int total = 0;

    for (int i = 0; i < rounds; i++)
        total += callee(i);
    return total;
}

__attribute__((noipa)) void rare_event(void)
{
    __asm__ volatile("nop");
}

static void *work(void *unused)
{
    for (int expected = loop(100); !ending; usleep(500))
        CHECK(loop(100) == expected);
    return unused;
}

/* Answers each line with a line, until its input ends. "rare" calls rare_event. */
static void serve(void)
{
    pthread_t threads[2];
    char line[64];

    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, work, NULL);
    while (puts("ready"), fflush(stdout), fgets(line, sizeof line, stdin))
        if (!strcmp(line, "rare\n"))
            rare_event();
    CHECK(!ferror(stdin));
    ending = 1;
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
}

static void *reach_twice(void *unused)
{
    loop(100000);
    rare_event();
    loop(100000);
    rare_event();
    return unused;
}

static void rare_in_a_thread(void)
{
    pthread_t threads[2];

    pthread_create(&threads[0], NULL, work, NULL);
    pthread_create(&threads[1], NULL, reach_twice, NULL);
    pthread_join(threads[1], NULL);
    ending = 1;
    pthread_join(threads[0], NULL);
}

static void loop_200(void)
{
    loop(200);
}

static void busy_until_input_ends(void)
{
    char byte;

    fcntl(0, F_SETFL, O_NONBLOCK);
    while (read(0, &byte, 1))
        loop(10000);
}

/* After each line that it waits for, rewrites some of its code through a descriptor. */
static void polls_and_patches(void)
{
    int poller = epoll_create(1), memory = open("/proc/self/mem", O_RDWR);
    struct epoll_event event = {.events = EPOLLIN};
    char byte;

    CHECK(!epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event));
    for (int i = 1;; i++) {
        CHECK(pwrite(memory, &i, 4, (uintptr_t)patched + 1) == 4 && patched() == i);
        puts("ready"), fflush(stdout);
        CHECK(epoll_wait(poller, &event, 1, -1) == 1);
        if (!read(0, &byte, 1))
            return;
    }
}

static void counts_signals(void) /* prints each SIGINT, SIGTERM and SIGHUP, and ends at SIGUSR1 */
{
    sigset_t set;
    int number;

    sigfillset(&set);
    sigdelset(&set, SIGTSTP);
    sigprocmask(SIG_BLOCK, &set, NULL);
    for (number = 0; number != SIGUSR1; sigwait(&set, &number))
        printf("%d\n", number), fflush(stdout);
}

MAIN(CASE(serve), CASE(rare_in_a_thread), CASE(loop_200), CASE(busy_until_input_ends),
     CASE(counts_signals), CASE(polls_and_patches))
