/* Does what its input names. */
#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

static volatile int total, calls;
static int is_initialised, shared_file = -1;

static void *work(void *rounds)
{
    for (long i = 0; i < (long)rounds; i++)
        total += i;
    return NULL;
}

static void handler(int number)
{
    work((void *)(long)number);
}

static void *crash(void *unused)
{
    raise(SIGSEGV);
    return unused;
}

static void in_a_thread(void *(*function)(void *))
{
    pthread_t thread;

    pthread_create(&thread, NULL, function, (void *)7);
    pthread_join(thread, NULL);
}

static void *rest(void *unused)
{
    while (pause())
        ;
    return unused;
}

__attribute__((constructor)) static void before_main(void)
{
    pthread_t thread;

    signal(SIGUSR2, handler);
    if (getenv("EARLY_THREAD"))
        pthread_create(&thread, NULL, rest, NULL);
    if (getenv("EARLY_EXIT"))
        exit(3);
    if (getenv("EARLY_FILE"))
        shared_file = open("/proc/self/exe", O_RDONLY);
    if (getenv("EARLY_CHILD") && !fork())
        rest(NULL);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    is_initialised = *argc > 0 && strstr((*argv)[0], "deeds");
    return 0;
}

#define IS(name) (size == strlen(name) && !memcmp(data, name, size))

static void with_processes(const uint8_t *data, size_t size)
{
    int status;

    if (IS("fork")) {
        if (!fork())
            _exit(work((void *)9) ? 1 : 5);
        wait(&status);
        exit(WEXITSTATUS(status));
    }
    if (IS("daemon") && !fork()) {
        setsid();
        if (fork())
            _exit(0);
        rest(NULL);
    }
    if (IS("hang with children")) {
        fork();
        fork();
        rest(NULL);
    }
    if (IS("exec"))
        execl("/bin/sh", "sh", "-c", "exit 7", NULL);
    if (size >= 11 && !memcmp(data, "exec itself", 11))
        execl("/proc/self/exe", "deeds", "/dev/null", NULL);
    if (IS("system"))
        exit(WEXITSTATUS(system("exit 8")));
    if (IS("kill group"))
        kill(0, SIGTERM);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char byte;

    calls++;
    with_processes(data, size);
    if (IS("abort"))
        abort();
    if (IS("exit"))
        exit(4);
    while (IS("spin"))
        total++;
    if (IS("stop"))
        raise(SIGSTOP);
    if (IS("thread"))
        in_a_thread(work);
    if (IS("thread crash"))
        in_a_thread(crash);
    if (IS("signal")) {
        signal(SIGUSR1, handler);
        raise(SIGUSR1);
        raise(SIGUSR2);
    }
    if (IS("close")) {
        for (int descriptor = 0; descriptor < 1024; descriptor++)
            close(descriptor);
        work((void *)(long)atoi("3"));
    }
    if (IS("append"))
        fcntl(0, F_SETFL, O_APPEND);
    if (IS("bad clone"))
        syscall(435 /* clone3 */, 8L, 88L);
    if (IS("descriptor"))
        exit(dup(0));
    if (IS("shared file"))
        exit(read(shared_file, &byte, 1) == 1 ? byte : 0);
    if (IS("plugin"))
        exit(((int (*)(void))dlsym(dlopen(getenv("PLUGIN"), RTLD_NOW), "answer"))());
    if (IS("calls"))
        exit(calls);
    if (IS("initialised"))
        exit(is_initialised);
    if (IS("overrun"))
        total = data[size];
    return 0;
}
