/* Runs code from everywhere that an export must carry: itself, libc, the vdso, and memory that it
 * writes. An argument adds a thread and a child process, rewrites the generated code, or patches
 * the program's own. */

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* xor %eax, %eax; 1: inc %eax; cmp $5, %eax; jne 1b; ret */
static const unsigned char count_to_five[] = {0x31, 0xc0, 0xff, 0xc0, 0x83,
                                              0xf8, 5,    0x75, 0xf9, 0xc3};
/* push $7; pop %rax; ret */
static const unsigned char seven[] = {0x6a, 7, 0x58, 0xc3};

static int generate_and_call(void *page, const unsigned char *code, size_t size)
{
    mprotect(page, 4096, PROT_READ | PROT_WRITE);
    memcpy(page, code, size);
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    return ((int (*)(void))page)();
}

__attribute__((noinline)) static void *read_clock(void *unused)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return unused;
}

/* It has a page to itself, so that nothing else runs there before it is patched. */
__asm__(".pushsection .text; .balign 4096; patched: ud2; .balign 4096; .popsection");
extern char patched[];

int main(int argc, char **argv)
{
    void *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    read_clock(NULL);
    if (generate_and_call(page, count_to_five, sizeof count_to_five) != 5)
        return 1;
    if (argc > 1 && !strcmp(argv[1], "rewrite"))
        return generate_and_call(page, seven, sizeof seven) != 7;
    if (argc > 1 && !strcmp(argv[1], "patch"))
        return generate_and_call(patched, count_to_five, sizeof count_to_five) != 5;
    if (argc > 1 && !strcmp(argv[1], "family")) {
        pthread_t thread;

        pthread_create(&thread, NULL, read_clock, NULL);
        pthread_join(thread, NULL);
        if (fork() == 0)
            execl(argv[0], argv[0], NULL);
        wait(NULL);
    }
    return 0;
}
