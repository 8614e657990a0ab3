/*
 * Makes the trace, for a PMU that `executes`: a thread single-steps the event's task and all its
 * descendants, and appends what a CPU would write to the trace file. It shares no code with ptcap.
 *
 * The tasks run at once, and their steps are written as if one CPU switched between them. All of a
 * task's packets are in the file before it enters the kernel.
 */
#include "rig.h"

#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>

#define MOST_TASKS 256
#define OVERFLOW_MARK 0x2146564f00841f0f /* a long NOP that holds "OVF!" */

enum { TIP_PGD = 0x01, TIP = 0x0d, TIP_PGE = 0x11, FUP = 0x1d };
enum kind { PLAIN, CONDITIONAL, DIRECT, INDIRECT, KERNEL, OVERFLOW };

struct task {
    int tid;
    bool has_run;
    u64 ip, next; /* `next` is known only for a conditional branch */
    enum kind kind;
};

struct cpu {
    struct event event;
    struct task tasks[MOST_TASKS], *tracing; /* the one whose code is being traced now */
    u64 last_ip, since_psb, bits;
    int file, used, seized;
    u8 packets[PAGE];
};

static void flush(struct cpu *cpu)
{
    RAW(write, cpu->file, cpu->packets, cpu->used);
    cpu->used = 0;
}

static void put(struct cpu *cpu, u64 bytes, int count)
{
    memcpy(cpu->packets + cpu->used, &bytes, 8);
    cpu->used += count;
    cpu->since_psb += count;
}

static void put_bits(struct cpu *cpu)
{
    if (cpu->bits > 1)
        put(cpu, cpu->bits << 1, 1);
    cpu->bits = 1;
}

static void put_ip(struct cpu *cpu, int header, u64 ip)
{
    u64 changed = ip ^ cpu->last_ip;
    int form = changed >> 16 == 0 ? 1 : changed >> 32 == 0 ? 2 : ip >> 47 ? 6 : 3;

    put_bits(cpu);
    put(cpu, form << 5 | header, 1);
    put(cpu, cpu->last_ip = ip, form == 6 ? 8 : 2 * form);
}

static void put_psb(struct cpu *cpu)
{
    put_bits(cpu);
    put(cpu, 0x8202820282028202, 8);
    put(cpu, 0x8202820282028202, 8);
    cpu->last_ip = cpu->since_psb = 0;
    put(cpu, 0x0199, 2);
    if (cpu->tracing)
        put_ip(cpu, FUP, cpu->tracing->ip);
    put(cpu, 0x2302, 2);
}

static bool is_traced(const struct cpu *cpu, u64 ip)
{
    const struct filter *filter = &cpu->event.filter;

    for (int i = 0; i < filter->count; i++)
        if (ip - filter->start[i] < filter->size[i])
            return true;
    return !filter->count;
}

static void enter_kernel(struct cpu *cpu, bool is_interrupt)
{
    if (!cpu->tracing)
        return;
    if (is_interrupt)
        put_ip(cpu, FUP, cpu->tracing->ip);
    put_bits(cpu);
    put(cpu, TIP_PGD, 3); /* and two PADs */
    cpu->tracing = NULL;
    flush(cpu);
}

/* The task's next instruction runs. The driver asks for a PSB when an event first starts. */
static void switch_to(struct cpu *cpu, struct task *task)
{
    if (cpu->tracing != task)
        enter_kernel(cpu, true);
    if (!task->has_run || cpu->since_psb > 2048u << (cpu->event.attr.config >> 24 & 15))
        put_psb(cpu);
    task->has_run = true;
    if (!cpu->tracing && is_traced(cpu, task->ip)) {
        put_ip(cpu, TIP_PGE, task->ip);
        cpu->tracing = task;
    }
}

static void executed(struct cpu *cpu, struct task *task, u64 ip)
{
    switch_to(cpu, task);
    if (cpu->tracing && !is_traced(cpu, ip)) {
        if (task->kind == PLAIN)
            put_ip(cpu, FUP, ip);
        put_ip(cpu, TIP_PGD, ip);
        cpu->tracing = NULL;
    } else if (cpu->tracing && task->kind == CONDITIONAL) {
        if ((cpu->bits = cpu->bits << 1 | (ip != task->next)) >> 6)
            put_bits(cpu);
    } else if (cpu->tracing && task->kind == INDIRECT) {
        put_ip(cpu, TIP, ip);
    } else if (cpu->tracing && task->kind == OVERFLOW) {
        cpu->bits = 1, cpu->last_ip = 0;
        put(cpu, 0xf302, 2);
        put_ip(cpu, FUP, ip);
    }
    if (cpu->used > (cpu->tracing ? 3000 : 0))
        flush(cpu);
}

static void look_at(struct task *task, u64 ip)
{
    u64 words[2] = {0, 0};
    const u8 *code = (u8 *)words, *op = code;

    for (int i = 0; i < 2; i++)
        RAW(ptrace, PTRACE_PEEKTEXT, task->tid, ip + 8 * i, &words[i]);
    for (int back = 1; !words[0] && back < 8; back++) /* at the very end of a mapping */
        if (!RAW(ptrace, PTRACE_PEEKTEXT, task->tid, ip - back, &words[0]))
            words[0] >>= 8 * back;
    while (op < code + 12 && (*op >> 4 == 4 || memchr("\x2e\x3e\x64\x65\x66\x67\xf2\xf3", *op, 8)))
        op++;
    bool is_long = op[0] == 0x0f && op[1] >> 4 == 8;
    int operation = op[1] >> 3 & 7;

    task->ip = ip;
    task->next = ip + (op - code) + (is_long ? 6 : 2);
    if (is_long || *op >> 4 == 7 || (*op & 0xfc) == 0xe0)
        task->kind = CONDITIONAL;
    else if (*op == 0xe8 || *op == 0xe9 || *op == 0xeb)
        task->kind = DIRECT;
    else if (*op == 0xc2 || *op == 0xc3 || (*op == 0xff && (operation == 2 || operation == 4)))
        task->kind = INDIRECT;
    else if (*op == 0xcc || *op == 0xcd || (op[0] == 0x0f && op[1] == 0x05))
        task->kind = KERNEL;
    else
        task->kind = words[0] == OVERFLOW_MARK ? OVERFLOW : PLAIN;
}

static struct task *task_of(struct cpu *cpu, int tid)
{
    struct task *spare = NULL;

    for (struct task *task = cpu->tasks; task < cpu->tasks + MOST_TASKS; task++) {
        if (task->tid == tid)
            return task;
        spare = spare || task->tid ? spare : task;
    }
    if (!spare)
        abort();
    *spare = (struct task){.tid = tid};
    return spare;
}

static void take_stop(struct cpu *cpu, int tid, int status)
{
    struct task *task = task_of(cpu, tid);
    int event = status >> 16, deliver = event ? 0 : WSTOPSIG(status);
    bool is_over = LOAD(cpu->seized) < 0;
    siginfo_t info = {0};
    u64 ip = 0;

    RAW(ptrace, PTRACE_PEEKUSER, tid, offsetof(struct user, regs.rip), &ip);
    if (deliver == SIGTRAP && !RAW(ptrace, PTRACE_GETSIGINFO, tid, 0, &info) && info.si_code > 0 &&
        info.si_code != SI_KERNEL)
        deliver = 0; /* after an instruction, a system call, or the start of a handler */
    if (info.si_code == TRAP_TRACE && task->kind != KERNEL)
        executed(cpu, task, ip);
    else if (cpu->tracing == task)
        enter_kernel(cpu, true);
    if (!WIFSTOPPED(status) || event == PTRACE_EVENT_EXIT || is_over ||
        (event == PTRACE_EVENT_EXEC && cpu->event.attr.remove_on_exec)) {
        enter_kernel(cpu, true);
        RAW(ptrace, PTRACE_DETACH, tid, 0, deliver);
        task->tid = 0;
        return;
    }
    look_at(task, ip);
    if (task->kind == KERNEL && !event && !deliver) {
        switch_to(cpu, task);
        enter_kernel(cpu, false);
    }
    RAW(ptrace, PTRACE_SINGLESTEP, tid, 0, deliver);
}

static void *step_all(void *argument)
{
    const long options = PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
                         PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT;
    struct cpu *cpu = argument;
    int status, tid = cpu->event.tid;
    cpu_set_t beside = {0};

    CPU_SET(cpu->event.cpu, &beside); /* a step is far quicker there */
    RAW(sched_setaffinity, 0, sizeof beside, &beside);
    if (RAW(ptrace, PTRACE_SEIZE, tid, 0, options) || RAW(ptrace, PTRACE_INTERRUPT, tid))
        abort();
    STORE(cpu->seized, 1);
    while ((tid = RAW(wait4, -1, &status, __WALL | __WNOTHREAD)) > 0)
        take_stop(cpu, tid, status);
    RAW(close, cpu->file);
    return NULL;
}

/* Only for the coverage preset, as it writes no times and compresses no returns. */
bool is_stepped(const struct event *event)
{
    return settings.executes && event->attr.config & 1 << 11;
}

/* Call when the event is first enabled, by when its filters are set. */
void start_stepping(struct event *event)
{
    struct cpu *cpu = calloc(1, sizeof *cpu);
    pthread_t thread;

    if (!cpu)
        abort();
    *cpu = (struct cpu){*event, .bits = 1};
    cpu->file = open(settings.trace, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (pthread_create(&thread, NULL, step_all, cpu) || pthread_detach(thread))
        abort();
    while (!LOAD(cpu->seized))
        usleep(100);
    event->stepper = &cpu->seized;
}
