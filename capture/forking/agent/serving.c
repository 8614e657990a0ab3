/* The server's loop, and the start of each child. */
#include "agent.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define RED_ZONE 128

/* What the kernel does not pass on to a fork, or the server has had to change. */
struct heritage {
    uint64_t robust_list, robust_size;
    struct action on_child;
};

/* As the C library's fork does it, but with no handlers to run. */
static long fork_quietly(const struct heritage *heritage)
{
    const struct setup *setup = &process->setup;
    long flags = SIGCHLD | (setup->tid_address ? CLONE_CHILD_SETTID : 0) |
                 (setup->clears_tid ? CLONE_CHILD_CLEARTID : 0);
    long pid = SYS(clone, flags, 0, 0, setup->tid_address);

    if (!pid && heritage->robust_list)
        SYS(set_robust_list, heritage->robust_list, heritage->robust_size);
    if (!pid)
        SYS(prctl, PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

/* Ends whatever a child has left, all of which has become ours. */
static void sweep(long group)
{
    uint64_t words[2] = {0, 0};

    for (long pid; (pid = SYS(wait4, -1, NULL, WNOHANG | __WALL)) >= 0;)
        if (!pid) {
            SYS(kill, -group, SIGKILL);
            ask(KILL, words);
            SYS(wait4, -1, NULL, __WALL);
        }
    if (control->is_untidy)
        ask(TIDY, words);
}

/* Returns in the server, a fork of the held process that lacks any children which that has. */
static void become_server(struct heritage *heritage)
{
    struct action by_default = {0, 0, 0, 0};

    SYS(prctl, PR_SET_PDEATHSIG, SIGKILL);
    SYS(get_robust_list, 0, &heritage->robust_list, &heritage->robust_size);
    if (!process->is_native)
        wrap_handlers();
    SYS(rt_sigaction, SIGCHLD, &by_default, &heritage->on_child, 8);
    long pid = fork_quietly(heritage);

    if (pid) {
        SYS(close, process->setup.orders);
        SYS(close, process->setup.reports);
        SYS(wait4, pid, NULL, __WALL);
        quit();
    }
    SYS(prctl, PR_SET_CHILD_SUBREAPER, 1);
    end_run();
    control->server = SYS(getpid);
    uint64_t words[2] = {0, 0};

    ask(TIDY, words);
    await_release();
}

/* The bytes end where the memory does, so that reading beyond them is a crash. */
static void prepare_call(struct state *state)
{
    state->rsi = *(const uint32_t *)INPUT;
    state->rdi = COPY_END - state->rsi;
    copy((void *)state->rdi, (const void *)INPUT + 4, state->rsi);
}

static void start_call(struct state *state)
{
    start_run();
    prepare_call(state);
    *(uint64_t *)(state->rsp -= 8) = (uint64_t)returned;
    go_on_at(state, process->setup.function);
}

static bool has_children(void)
{
    siginfo_t info;

    return SYS(waitid, P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) != -ECHILD;
}

/* A child that quits here leaves its report to the server. */
void call_again(struct state *state)
{
    const struct setup *setup = &process->setup;

    if (++process->calls >= setup->calls || process->is_native != setup->is_native ||
        process->is_confined || control->is_lost || SYS(getpid) != process->pid || has_children() ||
        !report_return())
        quit();
    end_run();
    take_order();
    if (control->recorded)
        quit();
    start_call(state);
}

/* One call of the program's own code, once the caller has attached a recording. */
static _Noreturn void be_recorded(struct state *state)
{
    start_run();
    unwrap_handlers();
    SYS(prctl, PR_SET_PTRACER, process->setup.caller);
    prepare_call(state);
    control->recorded = process->pid;
    await_release();
    SYS(rt_sigprocmask, SIG_SETMASK, &state->mask, NULL, 8);
    call_and_exit(state->rdi, state->rsi, process->setup.function, state->rsp);
}

static void become_child(struct state *state, const struct heritage *heritage)
{
    const struct setup *setup = &process->setup;

    SYS(setpgid, 0, 0);
    if (heritage->on_child.handler || heritage->on_child.flags)
        SYS(rt_sigaction, SIGCHLD, &heritage->on_child, NULL, 8);
    if (!setup->function) {
        SYS(close, setup->orders);
        SYS(close, setup->reports);
        return go_on_at(state, setup->entry);
    }
    SYS(prctl, PR_SET_CHILD_SUBREAPER, 1);
    process->pid = SYS(getpid);
    state->rsp = (state->rsp - RED_ZONE) & -16;
    if (control->recorded)
        be_recorded(state);
    start_call(state);
}

void serve(struct state *state)
{
    const struct setup *setup = &process->setup;
    struct heritage heritage = {0, 0, {0, 0, 0, 0}};

    copy(&process->setup, (const void *)&control->setup, sizeof *setup);
    process->is_native = setup->is_native;
    become_server(&heritage);
    for (;;) {
        take_order();
        if (!setup->function)
            start_run();
        for (uint32_t i = 0; i < setup->rewound_count; i++)
            SYS(lseek, control->rewound[i].descriptor, control->rewound[i].offset, SEEK_SET);
        long pid = fork_quietly(&heritage);

        if (pid < 0)
            quit();
        if (!pid)
            return become_child(state, &heritage);
        int status = await_child(pid);

        sweep(pid);
        report_end(pid, status);
    }
}
