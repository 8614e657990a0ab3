/* Runs code that no file holds as it is: patched, copied or generated. argv[1] says which. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, ALL = PROT_READ | PROT_WRITE | PROT_EXEC };

__attribute__((noipa, aligned(PAGE))) unsigned long leaf(unsigned long value)
{
    return (value * 0x123456789abcdef ^ 0xfedcba987654321) + 0x1f2e3d4c5b6a7988; /* line: leaf */
}

__attribute__((noipa)) int neighbour(void)
{
    return 1;
}

static void call(void *code, int times)
{
    while (times--)
        ((unsigned long (*)(unsigned long))code)(1);
}

static char *new_page(void *at)
{
    return mmap(at, PAGE, ALL, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
}

static FILE *map, *dump;

static void open_log(const char *kind)
{
    char name[64];
    if (strcmp(kind, "jitdump")) {
        sprintf(name, "/tmp/perf-%d.map", getpid());
        map = fopen(name, "w");
        setvbuf(map, NULL, strcmp(kind, "buffered") ? _IOLBF : _IOFBF, PAGE);
    } else {
        sprintf(name, "jit-%d.dump", getpid());
        dump = fopen(name, "w+");
        fwrite((uint32_t[10]){0x4a695444, 1, 40, 62, 0, getpid()}, 40, 1, dump);
        fflush(dump);
        mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
    }
}

/* `size - 1` nops and a return, which then run so many times. */
static void generate(char *at, size_t size, const char *name, int times)
{
    static uint64_t count;
    char *page = (char *)((uintptr_t)at & -PAGE);
    mprotect(page, PAGE, PROT_READ | PROT_WRITE);
    memset(at, 0x90, size);
    at[size - 1] = 0xc3;
    mprotect(page, PAGE, PROT_READ | PROT_EXEC);
    if (map) {
        fprintf(map, "%lx %zx %s\n", (long)at, size, name);
    } else {
        uint64_t total = 56 + strlen(name) + 1 + size, address = (uintptr_t)at;
        fwrite((uint64_t[]){total << 32, 0, 0, address, address, size, count++}, 56, 1, dump);
        fwrite(name, strlen(name) + 1, 1, dump);
        fwrite(at, size, 1, dump);
    }
    call(at, times);
}

int main(int argc, char **argv)
{
    char *copy = new_page(NULL);
    if (!strcmp(argv[1], "patch")) {
        mprotect(leaf, PAGE, ALL);
        ((char *)neighbour)[1] = 2;
        call(neighbour, 1);
        call(leaf, 5);
    } else if (!strcmp(argv[1], "copy")) {
        call(memcpy(copy, leaf, PAGE), 5);
    } else if (!strcmp(argv[1], "remap")) { /* as for huge pages */
        mremap(memcpy(copy, leaf, PAGE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, leaf);
        call(leaf, 5);
    } else if (!strcmp(argv[1], "memfd") || !strcmp(argv[1], "unload")) {
        char name[64];
        int file = open(argv[2], O_RDONLY), memory = memfd_create("library", 0);
        sendfile(memory, file, NULL, 1 << 20);
        sprintf(name, "/proc/self/fd/%d", argv[1][0] == 'm' ? memory : file);
        void *library = dlopen(name, RTLD_NOW), *code = dlsym(library, "leaf");
        call(code, 5);
        dlclose(library);
        call(memcpy(new_page(code), "\x90\xc3", 2), 3);
    } else { /* the kind of log, and then each function as OFFSET SIZE NAME CALLS */
        open_log(argv[1]);
        for (char **word = argv + 2; word < argv + argc; word += 4)
            generate(copy + atoi(word[0]), atoi(word[1]), word[2], atoi(word[3]));
        fflush(NULL);
        if (!fork()) {
            call(copy, 100);
            _exit(0);
        }
        wait(NULL);
    }
}
