/* Each letter of the input is something to do. It runs few instructions, for single-stepping. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile unsigned total;

__attribute__((noinline)) static void *work(void *rounds)
{
    for (uintptr_t i = 0; i < (uintptr_t)rounds; i++)
        if (i % 3)
            total++;
        else
            __asm__ volatile("nop");
    return NULL;
}

static void handle(int number)
{
    work((void *)(uintptr_t)number);
}

static int compare(const void *left, const void *right)
{
    return *(const char *)left - *(const char *)right;
}

static void move(void)
{
    cpu_set_t others;

    memset(&others, 0xff, sizeof others);
    CPU_CLR(sched_getcpu(), &others);
    sched_setaffinity(0, sizeof others, &others);
}

static void act(char letter)
{
    char letters[] = "cab", *const argv[] = {"", "/dev/null", NULL};
    pthread_t thread;

    switch (letter) {
    case 'w':
        work((void *)7);
        break;
    case 'W':
        work((void *)300);
        break;
    case 'q':
        qsort(letters, 3, 1, compare);
        break;
    case 't':
        pthread_create(&thread, NULL, work, (void *)40);
        work((void *)50);
        pthread_join(thread, NULL);
        break;
    case 'f':
        if (!fork())
            _exit(!!work((void *)9));
        wait(NULL);
        break;
    case 's':
        signal(SIGUSR1, handle);
        raise(SIGUSR1);
        break;
    case 'e':
        execv(OTHER, argv);
        break;
    case 'E':
        execv("/proc/self/exe", argv);
        break;
    case 'c':
        for (int descriptor = 0; descriptor < 8; descriptor++)
            close(descriptor);
        break;
    case 'h':
        pause();
        break;
    case 'm':
        move();
        break;
    case '!':
        *(volatile int *)(uintptr_t)(total & 8) = 1;
        break;
    }
}

/* An input that starts with `o` has the virtual PMU overflow. Its next bytes take no branch. */
__attribute__((noinline)) int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size && data[0] == 'o') {
        __asm__ volatile(".byte 0x0f, 0x1f, 0x84, 0, 'O', 'V', 'F', '!'");
        return 0;
    }
    for (size_t i = 0; i < size; i++)
        act(data[i]);
    return 0;
}

int main(int argc, char **argv)
{
    uint8_t data[16];
    ssize_t size = read(argc > 1 ? open(argv[1], O_RDONLY) : 0, data, sizeof data);

    _exit(size < 0 ? 2 : LLVMFuzzerTestOneInput(data, size));
}
