// Wanders through calls at random, and leaves or switches its stack in the way that its argument
// names. It keeps its own list of the open calls, and prints that at each call of probe().
#undef _FORTIFY_SOURCE
#include <alloca.h>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <semaphore.h>
#include <ucontext.h>

#define KEEP extern "C" __attribute__((noipa))

enum { FIBERS = 4, STACK = 32 << 10, DEEPEST = 7 };

struct Fiber {
    const char *names[DEEPEST + 4];
    sigjmp_buf *handlers[DEEPEST + 4];
    int depth;
    bool started;
    ucontext_t context;
    jmp_buf resume;
    char *pointer, stack[STACK];
};

static Fiber fibers[FIBERS], *current = fibers;
static void (*disturb)();
static volatile int sink, probes;
static bool grows;

static unsigned chance(unsigned limit)
{
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

KEEP void probe()
{
    for (int level = 0; level < current->depth; level++)
        printf("%s%c", current->names[level], level + 1 < current->depth ? ' ' : '\n');
    if (!(probes = probes - 1))
        exit(0);
}

KEEP void wander();
#define OPEN()                        \
    const int depth = current->depth; \
    current->handlers[depth] = nullptr, current->names[current->depth++] = __func__
#define CLOSE() (current->depth = depth + 1, probe(), current->depth = depth)

KEEP void plain()
{
    OPEN();
    wander();
    CLOSE();
}

// One function that catches at one of its calls, and not at the other.
KEEP void catching()
{
    OPEN();
    if (chance(2)) {
        wander();
        sink = 1;
    } else {
        try {
            wander();
        } catch (int) {
        }
    }
    CLOSE();
}

KEEP void saving()
{
    sigjmp_buf handler;
    OPEN();
    if (chance(2)) {
        wander();
        sink = 1;
    } else if (!sigsetjmp(*(current->handlers[depth] = &handler), 1)) {
        if (grows)
            memset(alloca(64 + sink), sink, 64), sink = chance(2);
        wander();
    }
    CLOSE();
}

KEEP void wander()
{
    static void (*const functions[])() = {plain, catching, saving};
    while (current->depth < DEEPEST && chance(3))
        functions[chance(3)]();
    if (!chance(2))
        disturb();
    sink = 0;
}

KEEP void fiber_main()
{
    sigjmp_buf handler;
    OPEN();
    current->handlers[depth] = &handler;
    for (sigsetjmp(handler, 1);;) {
        current->depth = 1;
        try {
            wander();
        } catch (int) {
        }
    }
}

static Fiber *pass_on()
{
    Fiber *old = current;
    current = &fibers[(old - fibers + 1 + chance(FIBERS - 1)) % FIBERS];
    return old;
}

static void throws()
{
    throw 1;
}

static void jump_out(unsigned skipped)
{
    for (int level = current->depth; level--;)
        if (current->handlers[level] && (!level || !skipped--))
            siglongjmp(*current->handlers[level], 1);
}

static void jumps_to_the_nearest()
{
    jump_out(0);
}
static void jumps_to_any()
{
    jump_out(chance(3));
}
static void jumps_after_alloca()
{
    grows = true, jumps_to_any();
}

static void jumps_from_another_stack()
{
    stack_t stack = {fibers[1].stack, 0, STACK};
    struct sigaction action = {};
    action.sa_handler = [](int) { jumps_to_any(); };
    action.sa_flags = SA_ONSTACK;
    sigaltstack(&stack, nullptr), sigaction(SIGUSR1, &action, nullptr), raise(SIGUSR1);
}

static ucontext_t *context_of(Fiber *fiber)
{
    if (!fiber->started) {
        getcontext(&fiber->context);
        fiber->context.uc_stack = {fiber->stack, 0, STACK};
        makecontext(&fiber->context, fiber_main, 0);
    }
    fiber->started = true;
    return &fiber->context;
}

KEEP void swaps()
{
    Fiber *old = pass_on();
    swapcontext(&old->context, context_of(current));
    sink = 0;
}

// As QEMU's coroutines do.
KEEP void swaps_by_longjmp()
{
    if (_setjmp(pass_on()->resume))
        return;
    if (current->started)
        _longjmp(current->resume, 1);
    setcontext(context_of(current));
}

extern "C" void by_return(char **old, char *pointer), by_jump(char **old, char *pointer);
#define SWITCH(name, ending)                                                                  \
    asm(".text; .type " #name ", @function; " #name ":"                                       \
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);" \
        "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx;" ending  \
        "; .size " #name ", . - " #name)
SWITCH(by_return, "ret");
SWITCH(by_jump, "pop %rax; jmp *%rax");

template <void how(char **, char *)> void swaps_by_hand()
{
    Fiber *old = pass_on();
    if (!current->started) {
        char *top = (char *)((unsigned long)(current->stack + STACK) & -16);
        *(void (**)())(top - 16) = fiber_main;
        current->pointer = top - 64, current->started = true;
    }
    how(&old->pointer, current->pointer);
    sink = 0;
}

// As greenlets do: all run at the same addresses, and each is copied away while it waits.
static char *shared_top;
static Fiber *leaving;

static void copy_stacks()
{
    memcpy(leaving->stack, leaving->pointer, shared_top - leaving->pointer);
    if (current->started) {
        memcpy(current->pointer, current->stack, shared_top - current->pointer);
    } else {
        *(void (**)())(shared_top - 16) = fiber_main;
        current->pointer = shared_top - 64, current->started = true;
    }
}

extern "C" void by_copying(char **old, char **pointer, char *scratch, void copy());
asm(".text; .type by_copying, @function; by_copying:"
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rbx; mov %rdx, %rsp; call *%rcx; mov (%rbx), %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret;"
    ".size by_copying, . - by_copying");

KEEP void swaps_by_copying()
{
    alignas(16) static char scratch[STACK];
    leaving = pass_on();
    by_copying(&leaving->pointer, &current->pointer, scratch + STACK, copy_stacks);
    sink = 0;
}

// Two threads take turns, so each resumes fibers that the other has left.
static sem_t turns[2];
static ucontext_t homes[2];
static int turn;

static void *carry(void *own)
{
    for (;;) {
        sem_wait(&turns[(long)own]);
        swapcontext(&homes[turn], context_of(current));
        sem_post(&turns[turn = chance(2)]);
    }
}

static void moves_between_threads()
{
    swapcontext(&pass_on()->context, &homes[turn]), sink = 0;
}

int main(int, char **arguments)
{
#define CASE(name, function) disturb = strcmp(arguments[1], name) ? disturb : function
    CASE("exceptions", throws);
    CASE("nearest longjmp", jumps_to_the_nearest);
    CASE("any longjmp", jumps_to_any);
    CASE("longjmp after alloca", jumps_after_alloca);
    CASE("sigaltstack", jumps_from_another_stack);
    CASE("swapcontext", swaps);
    CASE("longjmp between stacks", swaps_by_longjmp);
    CASE("switch by return", swaps_by_hand<by_return>);
    CASE("switch by jump", swaps_by_hand<by_jump>);
    CASE("copied stacks", swaps_by_copying);
    shared_top = (char *)((unsigned long)__builtin_frame_address(0) & -16);
    CASE("threads", moves_between_threads);
    probes = atoi(arguments[2]);
    if (disturb == moves_between_threads) {
        pthread_t other;
        sem_init(&turns[0], 0, 1), sem_init(&turns[1], 0, 0);
        pthread_create(&other, nullptr, carry, (void *)1);
        carry(nullptr);
    }
    current->started = true;
    fiber_main();
}
