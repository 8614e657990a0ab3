/* Each case prints the address of the last instruction that will complete, and then dies. */
#include "cases.h"

#define LAST(code, ...)                             \
    do {                                            \
        void *last;                                 \
        __asm__("lea 71f(%%rip), %0" : "=r"(last)); \
        printf("%p\n", last);                       \
        fflush(stdout);                             \
        __asm__ volatile(code : : __VA_ARGS__);     \
    } while (0)

static void null_store(void)
{
    LAST("nop; 71: nop; movl $1, (%0)", "r"(0L));
}

static void jump_to_unmapped(void)
{
    LAST("71: call *%0", "r"(0x1000L));
}

static void jump_to_data(void)
{
    LAST("71: jmp *%0", "r"(&arguments));
}

static void smashed_return(void) /* the return itself faults, as its target is not canonical */
{
    LAST("71: push %0; ret", "r"(0x4141414141414141));
}

static void stack_overflow(void) /* the call that finds no room for its address faults */
{
    char *stack = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    mprotect(stack, 4096, PROT_NONE);
    LAST("mov %0, %%rsp; 71: nop; call 71b", "r"(stack + 8192));
}

static void illegal(void)
{
    LAST("71: nop; ud2", "r"(0));
}

static void killed(void)
{
    LAST("71: syscall", "a"(SYS_kill), "D"(getpid()), "S"(SIGKILL));
}

static void after_seconds_of_work(void)
{
    for (time_t end = time(NULL) + 2; time(NULL) < end;)
        churn(1, 100000);
    null_store();
}

MAIN(CASE(null_store), CASE(jump_to_unmapped), CASE(jump_to_data), CASE(smashed_return),
     CASE(stack_overflow), CASE(illegal), CASE(killed), CASE(after_seconds_of_work))
