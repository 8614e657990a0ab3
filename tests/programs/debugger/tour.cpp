// One case for each thing that a debugger must follow. The tests find lines by their comments.
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

extern "C" {
volatile long sink;
long counter = 5;
alignas(64) __thread int own = 7;
extern const char greeting[] = "read only";

static inline __attribute__((always_inline)) void inlined(long value)
{
    sink = value; // in inlined
    sink += 1;
}

long leaf(long value)
{
    inlined(value); // in leaf
    return value + 1;
}

long fibonacci(long n)
{
    if (n < 2)
        return n;
    long first = fibonacci(n - 1); // first half
    return first + fibonacci(n - 2); // second half
}

double half(double value, int a, int b, int c, int d, int e, int f, int seventh)
{
    return value / 2 + (a + b + c + d + e + f + seventh); // in half
}

void fault(long *pointer)
{
    long local = 77;
    *pointer = local + counter; // the fault
}

void steps(void)
{
    counter = leaf(1); // step one
    counter += fibonacci(18); // step two
    for (int turn = 0; turn < 100000; turn++) sink++; // step three
    sink = half(3, 1, 2, 3, 4, 5, 6, 70) + strlen(getenv("PATH")); // step four
    fault((long *)8); // step five
}

void handler(int)
{
    leaf(2); // in handler
}

void giving_up(int)
{
    abort();
}

void signals(void)
{
    signal(SIGTRAP, handler);
    sink = 1; // before the signal
    __asm__ volatile("int3; nop");
    sink = 2; // after the signal
    signal(SIGSEGV, giving_up);
    fault((long *)16);
}

int ends[2];

void *worker(void *number)
{
    char byte;
    own = (long)number;
    for (int turn = 0; turn < 20000; turn++)
        fibonacci(1);
    leaf((long)number); // in worker
    if (number == (void *)2 && write(ends[1], "", 1))
        pause();
    return (void *)read(-1, &byte, 1);
}

void threads(void)
{
    pthread_t thread;
    char byte;
    sink = pipe(ends);
    pthread_create(&thread, NULL, worker, (void *)1);
    pthread_join(thread, NULL);
    fibonacci(1); // between the threads
    pthread_create(&thread, NULL, worker, (void *)2);
    sink = read(ends[0], &byte, 1);
    usleep(50000);
    leaf(3); // after the threads
    fault((long *)24);
}

void processes(char *self)
{
    if (!fork()) {
        leaf(4); // in the child
        execl(self, self, "steps", NULL);
    }
    wait(NULL);
    leaf(5); // in the parent
}

void plugins(char **paths)
{
    for (; *paths; paths++) {
        void *plugin = dlopen(*paths, RTLD_NOW);
        sink = ((long (*)(void))dlsym(plugin, "run"))(); // calls the plugin
        dlclose(plugin);
    }
}

void generated(void)
{
    char path[64];
    // push %rax; call *%rdi; pop %rcx; ret
    static const unsigned char code[] = {0x50, 0xff, 0xd7, 0x59, 0xc3};
    char *page = (char *)mmap(NULL, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    for (int version = 1; version <= 2; version++) {
        mprotect(page, 4096, PROT_READ | PROT_WRITE);
        memset(page, 0x90, 4096);
        memcpy(page + version, code, sizeof code);
        fprintf(map, "%lx %zx compiled_%d\n", (long)page, version + sizeof code, version);
        fflush(map);
        mprotect(page, 4096, PROT_READ | PROT_EXEC);
        ((long (*)(long (*)(long)))page)(leaf); // calls generated code
    }
}

jmp_buf landing;
ucontext_t home, fiber;

void thrower(void)
{
    throw 1;
}

void jumper(void)
{
    longjmp(landing, 1);
}

void in_fiber(void)
{
    swapcontext(&fiber, &home);
}

void exits(void)
{
    static char stack[1 << 16];
    try {
        thrower(); // throws
    } catch (int) {
        sink = 3; // catches
    }
    if (!setjmp(landing)) // lands
        jumper(); // jumps
    getcontext(&fiber);
    fiber.uc_stack = {stack, 0, sizeof stack};
    makecontext(&fiber, in_fiber, 0);
    swapcontext(&home, &fiber); // switches
    sink = 4; // is back
}

long endless(long depth)
{
    return depth < 0 ? 0 : endless(depth + 1) + 1; // goes deeper
}
}

int main(int, char **arguments)
{
    const char *name = arguments[1];
    if (!strcmp(name, "steps"))
        steps();
    if (!strcmp(name, "signals"))
        signals();
    if (!strcmp(name, "threads"))
        threads();
    if (!strcmp(name, "processes"))
        processes(arguments[0]);
    if (!strcmp(name, "plugins"))
        plugins(arguments + 2);
    if (!strcmp(name, "generated"))
        generated();
    if (!strcmp(name, "exits"))
        exits();
    if (!strcmp(name, "endless"))
        endless(0);
}
