/* Crashes in the way that its argument names, a few calls deep. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))

static int *volatile nowhere;
static void (*volatile wild)(void) = (void (*)(void))0x41414141;
static volatile int spinning, limit = -1;

static KEEP void store(void)
{
    *nowhere = 1; /* line: store */
}

static KEEP void smash(void)
{
    volatile uintptr_t *frame = __builtin_frame_address(0);
    for (int word = 0; word < 16; word++)
        frame[word] = 0x414141414141;
}

static KEEP int recurse(int depth)
{
    return depth == limit ? 0 : recurse(depth + 1) + spinning;
}

static KEEP void inner(const char *how)
{
    if (!strcmp(how, "smash"))
        smash();
    else if (!strcmp(how, "wild"))
        wild();
    else if (!strcmp(how, "abort"))
        abort();
    else if (!strcmp(how, "recurse"))
        recurse(0);
    else
        store(); /* line: inner */
}

static KEEP void *outer(void *how)
{
    inner(how); /* line: outer */
    return NULL;
}

static void *spin(void *unused)
{
    for (;;)
        spinning = 1;
    return unused;
}

int main(int count, char **arguments)
{
    pthread_t thread;

    if (count < 3)
        return outer(arguments[1]) != NULL;
    /* With a second argument, a worker crashes while one thread spins and another waits. */
    pthread_create(&thread, NULL, spin, NULL);
    while (!spinning)
        usleep(100);
    pthread_create(&thread, NULL, outer, arguments[1]);
    return pthread_join(thread, NULL);
}
