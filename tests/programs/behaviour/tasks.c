/* Threads and processes. */
#include "cases.h"
#include <spawn.h>

static pthread_barrier_t barrier;

static void *work(void *seed)
{
    return (void *)churn((uintptr_t)seed, 200);
}

static void *meet_and_work(void *seed)
{
    pthread_barrier_wait(&barrier);
    return work(seed);
}

static void join(pthread_t thread, uintptr_t seed)
{
    void *result;

    CHECK(!pthread_join(thread, &result) && result == work((void *)seed));
}

static void hundreds_of_threads(void)
{
    pthread_t threads[300];

    pthread_barrier_init(&barrier, NULL, 300);
    for (uintptr_t i = 0; i < 300; i++)
        CHECK(!pthread_create(&threads[i], NULL, meet_and_work, (void *)i));
    for (uintptr_t i = 0; i < 300; i++)
        join(threads[i], i);
}

static void thousands_of_short_threads(void)
{
    pthread_t threads[4];

    for (int round = 0; round < 500; round++) {
        for (uintptr_t i = 0; i < 4; i++)
            CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
        for (uintptr_t i = 0; i < 4; i++)
            join(threads[i], i);
    }
}

static void forks(void)
{
    for (int i = 0; i < 5; i++) {
        pid_t child = fork();

        if (!child && !fork())
            _exit(0);
        if (!child)
            wait(NULL), _exit(churn(i, 50) & 63);
        CHECK(WEXITSTATUS(status_of(child)) == (int)(churn(i, 50) & 63));
    }
}

static void nothing(void)
{
}

static void vforks(void)
{
    static volatile int shared;
    pid_t child = vfork();

    if (!child) {
        shared = 1;
        execl(arguments[0], arguments[0], "nothing", NULL);
        _exit(1);
    }
    CHECK(shared && status_of(child) == 0);
}

static void spawns(void)
{
    char *command[] = {arguments[0], "nothing", NULL};
    pid_t child;

    CHECK(posix_spawn(&child, "/nonexistent", NULL, NULL, command, NULL) == ENOENT);
    CHECK(!posix_spawn(&child, command[0], NULL, NULL, command, NULL) && status_of(child) == 0);
}

static void *spin(void *unused)
{
    for (;;)
        churn(1, 100), usleep(100);
    return unused;
}

static void *replace_process(void *unused)
{
    execl(arguments[0], arguments[0], "nothing", NULL);
    return unused;
}

static void exec_from_a_thread(void)
{
    pthread_t thread;

    pthread_create(&thread, NULL, spin, NULL);
    pthread_create(&thread, NULL, replace_process, NULL);
    spin(NULL);
}

static void exit_among_threads(void)
{
    pthread_t thread;

    for (int i = 0; i < 8; i++)
        pthread_create(&thread, NULL, spin, NULL);
    forks();
}

static void *make_threads(void *unused)
{
    for (pthread_t thread;;)
        if (!pthread_create(&thread, NULL, work, NULL))
            pthread_join(thread, NULL);
    return unused;
}

static void end_while_cloning(void) /* by an exit and by an exec, with threads half made */
{
    for (int i = 0; i < 6; i++) {
        pid_t child = fork();
        pthread_t thread;

        if (!child) {
            for (int j = 0; j < 4; j++)
                pthread_create(&thread, NULL, make_threads, NULL);
            usleep(30000);
            _exit(i % 2 && replace_process(NULL));
        }
        CHECK(status_of(child) == 0);
    }
}

/* Kills a child at some moment of its work, and waits until all that it made have gone. */
static void kill_during(void (*child_work)(void))
{
    for (int i = 0, ends[2]; i < 30; i++) {
        CHECK(!pipe(ends));
        pid_t child = fork();
        char byte;

        if (!child)
            child_work();
        close(ends[1]);
        usleep(i * 250);
        kill(child, SIGKILL);
        CHECK(status_of(child) == SIGKILL && !read(ends[0], &byte, 1) && !close(ends[0]));
    }
}

static void fork_for_ever(void)
{
    signal(SIGCHLD, SIG_IGN);
    while (fork())
        ;
    _exit(0);
}

static void exec_for_ever(void)
{
    execl(arguments[0], arguments[0], "exec_for_ever", NULL);
}

static void killed_while_forking(void)
{
    kill_during(fork_for_ever);
}

static void killed_during_exec(void)
{
    kill_during(exec_for_ever);
}

static void *outlive(void *leader)
{
    pthread_join((pthread_t)leader, NULL);
    spawns();
    puts("ok");
    exit(0);
}

static void leader_exits_first(void)
{
    pthread_t thread;

    pthread_create(&thread, NULL, outlive, (void *)pthread_self());
    pthread_exit(NULL);
}

static void *sleep_for_ever(void *unused)
{
    pthread_barrier_wait(&barrier);
    pause();
    return unused;
}

static void cancellation(void)
{
    pthread_t thread;
    void *result;

    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&thread, NULL, sleep_for_ever, NULL);
    pthread_barrier_wait(&barrier);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

MAIN(CASE(hundreds_of_threads), CASE(thousands_of_short_threads), CASE(forks), CASE(vforks),
     CASE(spawns), CASE(exec_from_a_thread), CASE(exit_among_threads), CASE(leader_exits_first),
     CASE(cancellation), CASE(nothing), CASE(end_while_cloning), CASE(killed_while_forking),
     CASE(killed_during_exec), CASE(exec_for_ever))
