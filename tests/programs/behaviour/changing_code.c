/* Code that changes while the program runs. */
#include "cases.h"
#include <dlfcn.h>

#define RWX (PROT_READ | PROT_WRITE | PROT_EXEC)
#define RW (PROT_READ | PROT_WRITE)
#define RX (PROT_READ | PROT_EXEC)

static int call(void *code)
{
    return ((int (*)(void))code)();
}

static unsigned char *map(void *address, int prot, int flags, int file)
{
    void *memory = mmap(address, 8192, prot, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);

    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Writes `nops` nops; mov $value, %eax; ret. Versions differ in length, so that decoders notice. */
static void *emit(unsigned char *at, int value)
{
    int nops = value % 4;

    memset(at, 0x90, nops);
    at[nops] = 0xb8;
    memcpy(at + nops + 1, &value, 4);
    at[nops + 5] = 0xc3;
    return at;
}

static void reloaded_library(void) /* the next two arguments name builds of plugin.c */
{
    void *first = NULL;

    for (int i = 0; i < 4; i++) {
        void *library = dlopen(arguments[2 + i % 2], RTLD_NOW), *answer = dlsym(library, "answer");

        first = first ? first : answer;
        CHECK(answer == first && call(answer) == 1 + i % 2);
        dlclose(library);
    }
}

static sigjmp_buf refused;

HANDLER(refuse)
{
    siglongjmp(refused, 1);
}

static void mprotect_cycles(void)
{
    unsigned char *code = map(NULL, RW, MAP_PRIVATE, -1);

    handle(SIGSEGV, refuse, 0);
    for (volatile int i = 0; i < 6; i++) {
        emit(code, i);
        mprotect(code, 4096, RX);
        CHECK(call(code) == i);
        mprotect(code, 4096, RW);
        if (!sigsetjmp(refused, 1))
            call(code), CHECK(0);
    }
}

static void rewritten_in_place(void)
{
    unsigned char *code = map(NULL, RWX, MAP_PRIVATE, -1);

    for (int i = 0; i < 12; i++) {
        CHECK(call(emit(code, i % 3)) == i % 3);
        CHECK(call(emit(code + 4093, i)) == i); /* across two pages */
    }
}

static void changed_and_changed_back(void) /* while only its neighbour ran */
{
    unsigned char *code = map(NULL, RWX, MAP_PRIVATE, -1);

    CHECK(call(emit(code, 1)) == 1);
    emit(code, 3);
    CHECK(call(emit(code + 64, 2)) == 2);
    CHECK(call(emit(code, 1)) == 1);
}

static void rewrites_its_next_instruction(void)
{
    /* movb %dil, 1(%rip); mov $0, %eax; ret */
    static const unsigned char source[] = {0x40, 0x88, 0x3d, 1, 0, 0, 0, 0xb8, 0, 0, 0, 0, 0xc3};
    int (*code)(int) = memcpy(map(NULL, RWX, MAP_PRIVATE, -1), source, sizeof source);

    for (int i = 0; i < 5; i++)
        CHECK(code(i) == i);
}

static void second_mapping(void)
{
    int files[] = {memfd_create("code", 0), fileno(tmpfile())};

    for (int i = 0; i < 4; i++) {
        CHECK(!ftruncate(files[i % 2], 8192));
        unsigned char *writable = map(NULL, RW, MAP_SHARED, files[i % 2]);
        unsigned char *code = map(NULL, RX, i < 2 ? MAP_SHARED : MAP_PRIVATE, files[i % 2]);

        for (int value = 0; value < 4; value++)
            CHECK(emit(writable, value) && call(code) == value);
    }
}

static void second_mapping_of_a_library(void) /* the next argument names one */
{
    int original = open(arguments[2], O_RDONLY), file = fileno(tmpfile());
    char start[8192];

    CHECK(read(original, start, 8192) == 8192 && write(file, start, 8192) == 8192);
    unsigned char *writable = map(NULL, RW, MAP_SHARED, file),
                  *code = map(NULL, RX, MAP_PRIVATE, file);

    for (int value = 0; value < 4; value++)
        CHECK(emit(writable + 4096, value) && call(code + 4096) == value);
}

static void replaced_mapping(void)
{
    unsigned char *code = map(NULL, RW, MAP_PRIVATE, -1);

    for (int i = 0; i < 4; i++) {
        unsigned char *fresh =
            emit(map(i % 2 ? code : NULL, RW, MAP_PRIVATE | (i % 2 ? MAP_FIXED : 0), -1), i);

        mprotect(fresh, 8192, RX);
        if (fresh != code)
            CHECK(mremap(fresh, 8192, 8192, MREMAP_MAYMOVE | MREMAP_FIXED, code) == code);
        CHECK(call(code) == i);
    }
}

extern unsigned char patchable[];
__asm__(".pushsection .text; patchable: mov $0, %eax; ret; .skip 8; .popsection");

static void patched_text(void)
{
    void *page = (void *)((uintptr_t)patchable & -4096);

    CHECK(call(patchable) == 0);
    mprotect(page, 8192, RWX);
    emit(patchable, 1);
    mprotect(page, 8192, RX);
    CHECK(call(patchable) == 1);
}

static void written_through_proc(void)
{
    unsigned char code[16];
    int memory;

    CHECK(call(patchable) == 0 && (memory = open("/proc/self/mem", O_RDWR)) >= 0);
    for (int i = 1; i < 4; i++)
        CHECK(pwrite(memory, emit(code, i), 9, (uintptr_t)patchable) == 9 && call(patchable) == i);
}

static void differs_after_fork(void)
{
    unsigned char *code = emit(map(NULL, RW, MAP_PRIVATE, -1), 1);
    pid_t child;

    mprotect(code, 4096, RX);
    CHECK(call(code) == 1);
    if (!(child = fork())) {
        mprotect(code, 4096, RW);
        mprotect(emit(code, 2), 4096, RX);
        _exit(call(code));
    }
    CHECK(WEXITSTATUS(status_of(child)) == 2 && call(code) == 1);
}

static pthread_barrier_t turn;

static void *call_in_turn(void *code)
{
    for (int i = 0; i < 10; i++) {
        pthread_barrier_wait(&turn);
        CHECK(call(code) == i);
        pthread_barrier_wait(&turn);
    }
    return NULL;
}

static void written_by_another_thread(void)
{
    unsigned char *code = map(NULL, RWX, MAP_PRIVATE, -1);
    pthread_t thread;

    pthread_barrier_init(&turn, NULL, 2);
    pthread_create(&thread, NULL, call_in_turn, code);
    for (int i = 0; i < 10; i++) {
        CHECK(call(emit(code, i)) == i);
        pthread_barrier_wait(&turn);
        pthread_barrier_wait(&turn);
    }
    pthread_join(thread, NULL);
}

MAIN(CASE(reloaded_library), CASE(mprotect_cycles), CASE(rewritten_in_place), CASE(second_mapping),
     CASE(changed_and_changed_back), CASE(rewrites_its_next_instruction), CASE(replaced_mapping),
     CASE(patched_text), CASE(written_through_proc), CASE(differs_after_fork),
     CASE(written_by_another_thread), CASE(second_mapping_of_a_library))
