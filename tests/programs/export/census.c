/* Runs the scene that its argument names, and prints how often it called each function. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))

static struct {
    _Atomic long leaf, classify, relay, descend, compare, work, handle, escape, never;
} *calls;
static jmp_buf way_out;
static volatile long sink;

static KEEP long leaf(long value)
{
    calls->leaf++;
    return value * 3 + 1;
}

static KEEP long relay(long value)
{
    calls->relay++;
    return leaf(value + 1);
}

static KEEP long classify(long value)
{
    calls->classify++;
    if (value % 7 == 0)
        sink = relay(value);
    else if (value < 0)
        sink = leaf(-value);
    switch (value % 5) {
    case 0:
        return leaf(value) + 2;
    case 1:
        sink = 11;
        break;
    case 2:
        sink += 12;
        break;
    case 3:
        sink ^= 13;
        break;
    case 4:
        sink *= 14;
        break;
    }
    return value;
}

static KEEP void descend(long depth)
{
    calls->descend++;
    if (depth)
        descend(depth - 1);
    sink = leaf(depth);
}

static KEEP int compare(const void *first, const void *second)
{
    calls->compare++;
    return *(const long *)first % 97 - *(const long *)second % 97;
}

static KEEP void *work(void *rounds)
{
    long values[16] = {0};
    calls->work++;
    for (long round = 0; round < (long)rounds; round++)
        values[round % 16] = classify(round);
    qsort(values, 16, sizeof *values, compare);
    descend(5);
    return NULL;
}

static KEEP void handle(int number)
{
    calls->handle++;
    sink = leaf(number);
}

static KEEP void escape(long depth)
{
    calls->escape++;
    if (depth)
        escape(depth - 1);
    if (calls->escape)
        longjmp(way_out, 1);
    sink = 0;
}

static KEEP void never(void)
{
    calls->never++;
    sink = leaf(0);
}

static KEEP void family(void)
{
    pthread_t threads[2];
    for (long number = 0; number < 2; number++)
        pthread_create(&threads[number], NULL, work, (void *)(30 + number));
    for (long number = 0; number < 2; number++)
        pthread_join(threads[number], NULL);
    if (!fork()) {
        work((void *)40);
        exit(0);
    }
    wait(NULL);
    signal(SIGUSR1, handle);
    raise(SIGUSR1);
    if (!setjmp(way_out))
        escape(3);
}

static KEEP void nap(long milliseconds)
{
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
    sink = 0;
}

int main(int count, char **arguments)
{
    const char *scene = count > 1 ? arguments[1] : "";
    calls = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    work((void *)(strcmp(scene, "long") ? 100L : 40000L));
    if (!strcmp(scene, "family"))
        family();
    if (!strcmp(scene, "deep"))
        descend(700);
    if (!strcmp(scene, "nap"))
        nap(200);
    if (!strcmp(scene, "never"))
        never();
    printf("{\"leaf\": %ld, \"classify\": %ld, \"relay\": %ld, \"descend\": %ld, \"compare\": %ld, "
           "\"work\": %ld, \"handle\": %ld, \"escape\": %ld, \"never\": %ld}\n",
           calls->leaf, calls->classify, calls->relay, calls->descend, calls->compare, calls->work,
           calls->handle, calls->escape, calls->never);
    fflush(stdout);
    if (!strcmp(scene, "crash"))
        ((void (*)(void))sink)();
    return 0;
}
