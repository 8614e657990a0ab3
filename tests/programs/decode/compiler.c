/* Generates a function across the edge of two pages, names it for perf, and rewrites it. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(void)
{
    char path[64];
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *code = pages + 4096 - 3;
    long sum = 0;

    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%lx 40 JS:*answer script.js:1\n", (long)code);
    fclose(map);
    for (int nops = 0; nops < 30; nops++) {
        mprotect(pages, 8192, PROT_READ | PROT_WRITE);
        code[0] = 0xb8; /* mov $nops, %eax */
        memcpy(code + 1, &nops, 4);
        memset(code + 5, 0x90, nops);
        code[5 + nops] = 0xc3;
        mprotect(pages, 8192, PROT_READ | PROT_EXEC);
        sum += ((int (*)(void))code)();
    }
    return sum != 435;
}
