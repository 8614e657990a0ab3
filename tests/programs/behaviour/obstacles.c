/* Programs that the translator cannot run, or that nothing under ptrace can. */
#include "cases.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

static void debugs_its_child(void)
{
    pid_t child = fork();

    if (!child)
        _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) || raise(SIGSTOP));
    CHECK(WIFSTOPPED(status_of(child)) && !ptrace(PTRACE_CONT, child, 0, 0) && !status_of(child));
}

static void attaches_to_its_child(void)
{
    int ends[2];
    char byte;

    CHECK(!pipe(ends));
    pid_t child = fork();

    close(ends[1]);
    while (!child)
        churn(1, 100), usleep(100);
    CHECK(!read(ends[0], &byte, 1)); /* so the child has run */
    CHECK(!ptrace(PTRACE_ATTACH, child, 0, 0) && WIFSTOPPED(status_of(child)));
    CHECK(!kill(child, SIGKILL) && status_of(child) == SIGKILL);
}

static void enters_32_bit_mode(void)
{
    /* inc %eax, which would be a prefix in 64-bit mode; ljmp $0x33, $back; back: ret */
    unsigned char code[] = {0x40, 0xea, 0, 0, 0, 0, 0x33, 0, 0xc3};
    unsigned char *low = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    uint32_t back = (uintptr_t)low + 8, result = 1;

    memcpy(code + 2, &back, 4);
    memcpy(low, code, sizeof code);
    __asm__ volatile("mov %%rsp, %%rbx; lea 2048(%1), %%rsp; call 1f; jmp 2f\n"
                     "1: push $0x23; push %1; lretq; 2: mov %%rbx, %%rsp"
                     : "+a"(result)
                     : "r"(low)
                     : "rbx", "memory");
    CHECK(result == 2);
}

static void forbid(int number)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}));
    churn(1, 20);
}

static void mild_sandbox(void)
{
    forbid(SYS_reboot);
}

static void harsh_sandbox(void)
{
    forbid(SYS_tkill);
}

static void sandbox_without_openat(void)
{
    struct timeval time;

    forbid(SYS_openat);
    CHECK(!gettimeofday(&time, NULL)); /* the vdso has no translations yet */
}

static void sandbox_without_restarts(void)
{
    forbid(SYS_restart_syscall);
    if (!fork())
        _exit(usleep(50000));
    CHECK(!usleep(1000000));
}

static void takes_the_caches_addresses(void)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    char *memory = mmap((void *)0x7e8080000000, 1 << 20, PROT_READ | PROT_WRITE, flags, -1, 0);

    CHECK(memory != MAP_FAILED);
    churn(1, 20);
    CHECK(!memory[0] && !memory[0x60000]);
}

static void forks_with_no_descriptor_free(void)
{
    pid_t child;

    CHECK(!syscall(SYS_setrlimit, 7, (long[]){3, 3})); /* RLIMIT_NOFILE */
    if (!(child = fork()))
        _exit(churn(1, 20) & 1);
    CHECK(WEXITSTATUS(status_of(child)) == (int)(churn(1, 20) & 1));
}

static void undumpable(void)
{
    unsigned char *code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    CHECK(!prctl(PR_SET_DUMPABLE, 0));
    *code = 0xc3;
    ((void (*)(void))code)();
    forks_with_no_descriptor_free();
}

#ifdef RSEQ
__attribute__((used, section("__rseq_cs"))) static char critical_sections[32];
#endif

MAIN(CASE(debugs_its_child), CASE(attaches_to_its_child), CASE(enters_32_bit_mode),
     CASE(mild_sandbox), CASE(harsh_sandbox), CASE(sandbox_without_openat),
     CASE(sandbox_without_restarts), CASE(takes_the_caches_addresses),
     CASE(forks_with_no_descriptor_free), CASE(undumpable))
