/* Ways of transferring control that a C program has. */
#include "cases.h"
#include <asm/prctl.h>
#include <immintrin.h>
#include <time.h>

static int depth(volatile int n)
{
    return n ? depth(n - 1) + n : 0;
}

static void recursion(void) /* deeper than the 64 returns that compress */
{
    CHECK(depth(150) == 11325);
}

static jmp_buf escape;

static void fall(volatile int n)
{
    if (n > 0)
        fall(n - 1);
    if (!n)
        longjmp(escape, 7);
}

static void long_jump(void)
{
    for (volatile int i = 0; i < 3; i++)
        if (!setjmp(escape))
            fall(5), CHECK(0);
}

static ucontext_t caller, coroutine;
static int turns;

static void take_turns(void)
{
    while (++turns < 5)
        swapcontext(&coroutine, &caller);
}

static void contexts(void)
{
    static char stack[65536];

    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, take_turns, 0);
    for (volatile int i = 1; i <= 5; i++) {
        swapcontext(&caller, &coroutine);
        CHECK(turns == i);
    }
}

static void vdso(void)
{
    struct timespec fast, slow;

    clock_gettime(CLOCK_MONOTONIC, &fast);
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &slow);
    CHECK(fast.tv_sec > 0 && fast.tv_sec <= slow.tv_sec);
}

static void own_gs(void)
{
    static uint64_t block[2] = {11, 22};
    uint64_t base, value;

    CHECK(!syscall(SYS_arch_prctl, ARCH_GET_GS, &base) && !base);
    CHECK(!syscall(SYS_arch_prctl, ARCH_SET_GS, block));
    churn(1, 20);
    __asm__ volatile("movq %%gs:8, %0; movq $33, %%gs:0" : "=r"(value) : : "memory");
    CHECK(value == 22 && block[0] == 33);
    CHECK(!syscall(SYS_arch_prctl, ARCH_GET_GS, &base) && base == (uintptr_t)block);
}

__attribute__((used, aligned(64))) static int32_t lanes[16] = {1, 2,  3,  4,  5,  6,  7,  8,
                                                               9, 10, 11, 12, 13, 14, 15, 16};

/* VEX and EVEX operands relative to rip, with masks, broadcasts and the registers that stand in. */
__attribute__((target("avx512f,bmi,bmi2"))) static void avx512(void)
{
    int32_t out[16];
    uint32_t masked;

    __asm__ volatile("movl $0x5555, %%eax; kmovw %%eax, %%k1\n"
                     "vmovdqa32 lanes(%%rip), %%zmm17\n"
                     "vpaddd lanes+4(%%rip)%{1to16%}, %%zmm17, %%zmm17%{%%k1%}\n"
                     "vpternlogd $0xf0, lanes(%%rip), %%zmm17, %%zmm17\n"
                     "vmovdqu32 %%zmm17, %0\n"
                     "vpshufd $0x1b, lanes(%%rip), %%ymm9; vmovd %%xmm9, %%esi\n"
                     "andn lanes+24(%%rip), %%esi, %%edi; vzeroupper"
                     : "=m"(out), "=D"(masked)
                     :
                     : "rax", "rsi", "k1", "xmm9", "xmm17");
    for (int i = 0; i < 16; i++)
        CHECK(out[i] == i + 1 + (i % 2 ? 0 : 2));
    CHECK(masked == 3);
}

MAIN(CASE(recursion), CASE(long_jump), CASE(contexts), CASE(vdso), CASE(own_gs), CASE(avx512))
