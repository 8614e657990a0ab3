/* A target that does what its arguments say, one step after another. See `steps` below. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))

static const char *trace;
static unsigned char *code;
static volatile int calls, ending;
static pthread_t crowd[8];

static void *run(void *words);

__attribute__((noinline)) void reached(void)
{
    calls++;
}

__attribute__((noinline)) void never_reached(void)
{
    calls--;
}

static void set_trace(char **step)
{
    trace = step[1];
}

/* Appends a file to the trace, as if the CPU had written it now. */
static void feed(char **step)
{
    static char bytes[1 << 20];
    int from = open(step[1], O_RDONLY), to = open(trace, O_WRONLY | O_APPEND);
    ssize_t size = read(from, bytes, sizeof bytes);

    CHECK(write(to, bytes, size) == size);
    close(from);
    close(to);
}

static void until(char **step)
{
    while (access(step[1], F_OK))
        continue;
}

static void say(char **step)
{
    printf("%s\n", step[1]);
    fflush(stdout);
}

static void ask(char **step)
{
    char answer;

    say(step);
    CHECK(read(0, &answer, 1) == 1);
}

static void pin(char **step)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(atoi(step[1]), &cpus);
    CHECK(!sched_setaffinity(0, sizeof cpus, &cpus));
}

static void reach(char **step)
{
    for (int count = atoi(step[1]); count; count--)
        reached();
}

static void *until_the_end(void *reaching)
{
    while (!ending) {
        if (reaching)
            reached();
        else
            usleep(1000);
    }
    return NULL;
}

/* Starts threads that `reach` or `doze` until the crowd is told to `end`. */
static void gather(char **step)
{
    ending = !strcmp(step[1], "end");
    for (size_t i = 0; i < sizeof crowd / sizeof *crowd; i++) {
        if (ending)
            CHECK(!pthread_join(crowd[i], NULL));
        else
            CHECK(!pthread_create(&crowd[i], NULL, until_the_end, strstr(step[1], "reach")));
    }
}

/* Takes the remaining steps in a new `thread` or `process`, and exits as that does. */
static void move_to(char **step)
{
    pthread_t thread;
    int status = 0;

    if (!strcmp(step[1], "thread")) {
        CHECK(!pthread_create(&thread, NULL, run, step + 2) && !pthread_join(thread, NULL));
    } else if (fork()) {
        CHECK(wait(&status) > 0 && WIFEXITED(status));
    } else {
        run(step + 2);
    }
    exit(WEXITSTATUS(status));
}

static void load(char **step)
{
    void *library = dlopen(step[1], RTLD_NOW);

    CHECK(library);
    ((int (*)(int))dlsym(library, "in_library"))(1);
}

static void delete(char **step)
{
    CHECK(!unlink(step[1]));
}

/* Writes and runs `mov eax, N; ret`, in one page of a large reservation. */
static void generate(char **step)
{
    int value = atoi(step[1]), everything = PROT_READ | PROT_WRITE | PROT_EXEC;

    if (!code)
        code = mmap(NULL, 256 * PAGE, everything, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    code[0] = 0xb8;
    memcpy(code + 1, &value, 4);
    code[5] = 0xc3;
    CHECK(((int (*)(void))code)() == value);
    printf("%p\n", (void *)code);
    fflush(stdout);
}

/* Logs `mov eax, 42; ret` in a jitdump in the given folder, maps it, and at once unmaps it. */
static void dump(char **step)
{
    const uint32_t header[10] = {0x4A695444, 1, sizeof header, 62};
    const char named_code[] = "f\0\xb8\x2a\0\0\0\xc3";
    uint64_t load[7] = {(sizeof load + 8) << 32, [5] = 6};
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char path[PAGE];
    int file;

    snprintf(path, sizeof path, "%s/jit-%d.dump", step[1], getpid());
    file = open(path, O_RDWR | O_CREAT, 0644);
    CHECK(write(file, header, sizeof header) > 0);
    CHECK(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    load[3] = load[4] = (uintptr_t)page;
    CHECK(write(file, load, sizeof load) > 0 && write(file, named_code, 8) == 8);
    memcpy(page, named_code + 2, 6);
    CHECK(!mprotect(page, PAGE, PROT_READ | PROT_EXEC) && !munmap(page, PAGE));
    printf("%p\n", page);
}

static int tracer(void)
{
    char status[4096] = "";
    int file = open("/proc/thread-self/status", O_RDONLY);

    CHECK(read(file, status, sizeof status - 1) > 0);
    close(file);
    return atoi(strstr(status, "TracerPid:") + strlen("TracerPid:"));
}

/* Waits until this thread `is` or `is-not` under ptrace. */
static void traced(char **step)
{
    while (!tracer() == !strcmp(step[1], "is"))
        continue;
}

/* Ends with a status, with a `crash`, or by running the program at a full path. */
static void end(char **step)
{
    if (*step[1] == '/')
        CHECK(!execl(step[1], step[1], NULL));
    if (!strcmp(step[1], "crash"))
        *(volatile int *)(uintptr_t)8 = 0;
    _exit(atoi(step[1]));
}

static const struct {
    const char *name;
    void (*take)(char **);
} steps[] = {
    {"trace", set_trace}, {"feed", feed},     {"until", until},       {"say", say},
    {"ask", ask},         {"pin", pin},       {"reach", reach},       {"crowd", gather},
    {"in", move_to},      {"load", load},     {"generate", generate}, {"traced", traced},
    {"end", end},         {"delete", delete}, {"dump", dump},
};

/* Each step is a name and one argument. */
static void *run(void *words)
{
    for (char **step = words; *step; step += 2) {
        size_t i = 0;

        while (strcmp(steps[i].name, *step))
            CHECK(++i < sizeof steps / sizeof *steps);
        steps[i].take(step);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc % 2);
    run(argv + 1);
}
