/* Changes to code whose translations other processes and threads are using. */
#include "cases.h"
#include <dlfcn.h>
#include <sys/resource.h>

#define RWX (PROT_READ | PROT_WRITE | PROT_EXEC)

/* It has a page to itself. */
int answer(void);
__asm__(".pushsection .text; .balign 4096; answer: mov $1, %eax; ret; .balign 4096; .popsection");

static volatile int seen;

static void set_answer(int value)
{
    CHECK(!mprotect(answer, 4096, RWX));
    ((volatile unsigned char *)answer)[1] = value;
    CHECK(!mprotect(answer, 4096, PROT_READ | PROT_EXEC));
}

static void patched_by_a_child(void)
{
    pid_t child;

    CHECK(answer() == 1);
    if (!(child = fork())) {
        set_answer(2);
        _exit(answer());
    }
    CHECK(WEXITSTATUS(status_of(child)) == 2 && answer() == 1);
    set_answer(3);
    if (!(child = fork()))
        _exit(answer());
    CHECK(WEXITSTATUS(status_of(child)) == 3 && answer() == 3);
}

static void crashes_in_a_child(int (*code)(void), int advice)
{
    CHECK(code() == 1 && !madvise(code, 4096, advice));
    pid_t child = fork();

    if (!child)
        _exit(code());
    CHECK(WTERMSIG(status_of(child)) == SIGSEGV);
}

static void kept_from_a_child(void)
{
    for (int i = 0; i < 2; i++) {
        void *code = mmap(NULL, 4096, RWX, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        memcpy(code, answer, 6);
        CHECK(!mprotect(code, 4096, PROT_READ | PROT_EXEC));
        crashes_in_a_child(code, i ? MADV_DONTFORK : MADV_WIPEONFORK);
    }
    crashes_in_a_child(answer, MADV_DONTFORK);
}

static void *spin(void *unused)
{
    while ((seen = answer()) == 1)
        continue;
    return unused;
}

static void patched_under_a_thread(void)
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, spin, NULL));
    while (!seen)
        usleep(100);
    set_answer(2);
    CHECK(!pthread_join(thread, NULL) && seen == 2);
}

static int (*volatile handed)(void);

static void *call_what_is_handed(void *unused)
{
    for (seen = 1; !handed;)
        continue;
    seen = handed();
    return unused;
}

/* The thread makes no system call between the library's coming and its first call of it. */
static void loaded_by_another_thread(void)
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, call_what_is_handed, NULL));
    while (!seen)
        usleep(100);
    handed = dlsym(dlopen(arguments[2], RTLD_NOW), "answer");
    CHECK(!pthread_join(thread, NULL) && seen == 2);
}

static void loaded_with_no_way_to_share(void)
{
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){200 << 20, 200 << 20}));
    int (*plugin)(void) = dlsym(dlopen(arguments[2], RTLD_NOW), "answer");

    CHECK(plugin() == 2);
}

static void many_mappings(void)
{
    for (int i = atoi(arguments[2]); i; i--) {
        char *memory = mmap(NULL, 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        CHECK(!mprotect(memory, 8192, PROT_READ | PROT_WRITE));
        CHECK(!madvise(memory, 8192, MADV_DONTNEED));
        CHECK(!munmap(mremap(memory, 8192, 16384, MREMAP_MAYMOVE), 16384));
    }
}

static void calls_from_generated_code(void)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    unsigned char *code = mmap((char *)answer + (1 << 30), 4096, RWX, flags, -1, 0);
    int32_t distance = (unsigned char *)answer - (code + 5);

    code[0] = 0xe9; /* jmp answer */
    memcpy(code + 1, &distance, sizeof distance);
    for (int i = atoi(arguments[2]); i; i--)
        CHECK(((int (*)(void))code)() == 1);
}

static void many_rewrites(void)
{
    unsigned char *code = mmap(NULL, 4096, RWX, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    for (int i = atoi(arguments[2]); i; i--) {
        int nops = i % 7;

        memset(code, 0x90, nops);
        code[nops] = 0xb8; /* mov $i, %eax; ret */
        memcpy(code + nops + 1, &i, 4);
        code[nops + 5] = 0xc3;
        CHECK(((int (*)(void))code)() == i);
    }
}

MAIN(CASE(kept_from_a_child), CASE(patched_by_a_child), CASE(patched_under_a_thread),
     CASE(loaded_by_another_thread), CASE(loaded_with_no_way_to_share), CASE(many_mappings),
     CASE(many_rewrites), CASE(calls_from_generated_code))
