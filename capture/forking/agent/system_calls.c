/* The system calls that translated code cannot just make. */
#include "agent.h"

#include <asm/prctl.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define SYSCALL_SIZE 2
#define CLONE3 435
#define SMALLEST_CLONE_ARGS 64
#define SET_USER_DISPATCH 59
#define SET_MODE_FILTER 1
#define MODE_STRICT 1

void open_gates(struct thread *thread)
{
    static const uint16_t gated[] = {
        SYS_rt_sigaction,  SYS_rt_sigreturn, SYS_clone, CLONE3,       SYS_vfork,  SYS_exit,
        SYS_execve,        SYS_execveat,     SYS_mmap,  SYS_mprotect, SYS_munmap, SYS_mremap,
        SYS_pkey_mprotect, SYS_arch_prctl,   SYS_prctl, SYS_seccomp,
    };

    for (size_t i = 0; i < sizeof gated / sizeof *gated; i++)
        thread->gates[gated[i] & 0xff] = true;
}

/* A task that shares our memory needs an area of its own. */
static long start_task(struct thread *parent, uint64_t flags)
{
    long area = SYS(mmap, 0, AREA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);

    if (area < 0)
        return area;
    struct thread *child = (struct thread *)(area + AREA_STACK);

    copy(child, parent, sizeof *child);
    child->self = child;
    child->frees_area = !(flags & CLONE_VFORK);
    child->state.rax = 0;
    child->state.target += SYSCALL_SIZE;
    long result = clone_into(child, parent->state.rax);

    if (result < 0 || flags & CLONE_VFORK)
        SYS(munmap, area, AREA_BYTES);
    return result;
}

/* The kernel reads the set before it finds the `how` invalid. */
static bool is_readable(uint64_t address)
{
    return SYS(rt_sigprocmask, -1, address, NULL, 8) == -EINVAL;
}

static uint64_t clone_flags(const struct state *state)
{
    if (state->rax == CLONE3)
        return state->rsi >= SMALLEST_CLONE_ARGS && is_readable(state->rdi)
                   ? *(uint64_t *)state->rdi
                   : 0;
    return state->rax == SYS_vfork ? CLONE_VM | CLONE_VFORK : state->rdi;
}

/* Has the thread come to this call again, but not by the translation that it is in. */
static void start_over(struct state *state)
{
    uint64_t words[2] = {state->target, 0};

    if (is_ours(state->target))
        ask(LOCATE, words);
    go_on_at(state, words[0]);
}

/* Code in this range may be about to change, in this process alone. */
static void distrust(struct state *state, uint64_t start, uint64_t size)
{
    uint64_t words[2] = {start, start + size};

    for (uint32_t i = 0; size && i < control->trusted_count; i++)
        if (start < control->trusted[i].end && control->trusted[i].start < start + size) {
            ask(DISTRUST, words);
            return start_over(state);
        }
}

/* Another program runs as it is. That loses nothing, unless it is a covered one. */
static void before_exec(int directory, uint64_t path, int flags)
{
    struct stat file;

    if (SYS(newfstatat, directory, path, &file, flags))
        return;
    for (uint32_t i = 0; i < process->setup.covered_count; i++)
        if (control->covered[i].device == file.st_dev && control->covered[i].inode == file.st_ino)
            control->is_lost = true;
}

/* `program` is the address of a struct sock_fprog. Libraries probe for seccomp with none. */
static bool forbids_our_calls(uint64_t program)
{
    uint64_t words[2] = {program, 0};

    if (program) {
        ask(CONFINE, words);
        process->is_confined = true;
    }
    return words[0];
}

/* Whether the call takes GS, or something else that the agent needs. */
static bool shuts_us_out(const struct state *state)
{
    uint32_t option = state->rdi;

    if (state->rax == SYS_arch_prctl)
        return option == ARCH_SET_GS;
    if (state->rax == SYS_seccomp)
        return option == SET_MODE_FILTER ? forbids_our_calls(state->rdx) : !option && !state->rsi;
    if (option == PR_SET_SECCOMP)
        return state->rsi == MODE_STRICT || forbids_our_calls(state->rdx);
    return option == SET_USER_DISPATCH || option == PR_SET_TSC;
}

static void give_result(struct state *state, long result)
{
    state->rax = result;
    state->target += SYSCALL_SIZE;
}

/* The target is the translated `syscall`, which runs unless this has made the call instead. */
void take_system_call(struct thread *thread)
{
    struct state *state = &thread->state;

    state->resume = (uint64_t)jump;
    switch (state->rax = (uint32_t)state->rax) {
    case SYS_rt_sigaction:
        give_result(state,
                    set_action(state->rdi, (void *)state->rsi, (void *)state->rdx, state->r10));
        break;
    case SYS_rt_sigreturn:
        end_handler(state);
    case SYS_clone:
    case CLONE3:
    case SYS_vfork:
        if (clone_flags(state) & CLONE_VM)
            give_result(state, start_task(thread, clone_flags(state)));
        break;
    case SYS_exit:
        if (thread->frees_area)
            unmap_and_exit((uint64_t)thread - AREA_STACK, state->rdi);
        break;
    case SYS_execve:
        before_exec(AT_FDCWD, state->rdi, 0);
        break;
    case SYS_execveat:
        before_exec(state->rdi, state->rsi, state->r8);
        break;
    case SYS_mmap:
        if (state->r10 & MAP_FIXED)
            distrust(state, state->rdi, state->rsi);
        break;
    case SYS_mremap:
        if (state->r10 & MREMAP_FIXED)
            distrust(state, state->r8, state->rdx);
        __attribute__((fallthrough));
    case SYS_mprotect:
    case SYS_pkey_mprotect:
    case SYS_munmap:
        distrust(state, state->rdi, state->rsi);
        break;
    case SYS_arch_prctl:
        if (state->rdi == ARCH_GET_GS && !SYS(arch_prctl, ARCH_GET_GS, state->rsi)) {
            *(uint64_t *)state->rsi = 0;
            return give_result(state, 0);
        }
        __attribute__((fallthrough));
    case SYS_prctl:
    case SYS_seccomp:
        if (shuts_us_out(state)) {
            give_up();
            start_over(state);
        }
    }
}
