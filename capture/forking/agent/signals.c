/* Runs the program's handlers as translated code, and shows them its own addresses. */
#include "agent.h"

#include <ucontext.h>

#define RESPITE 2000000 /* TSC ticks */

/* struct rt_sigframe. */
struct frame {
    uint64_t restorer;
    uint64_t flags, link, stack[3];
    mcontext_t context;
    uint64_t mask;
    siginfo_t info;
};

/* A thread that was in code of ours must go on there, so its slots are kept above the frame. */
struct longer_frame {
    struct frame frame;
    struct state slots;
};

_Static_assert(sizeof(struct frame) == 440 && sizeof(struct state) % 16 == 0, "the kernel's ABI");

static void wrap(int number)
{
    struct action action;

    if (SYS(rt_sigaction, number, NULL, &action, 8) || action.handler <= (uint64_t)SIG_IGN ||
        action.handler == (uint64_t)signalled)
        return;
    process->handlers[number] = action.handler;
    action.handler = (uint64_t)signalled;
    SYS(rt_sigaction, number, &action, NULL, 8);
}

void wrap_handlers(void)
{
    for (int number = 1; number <= SIGNALS; number++)
        wrap(number);
}

void unwrap_handlers(void)
{
    struct action action;

    for (int number = 1; number <= SIGNALS; number++)
        if (!SYS(rt_sigaction, number, NULL, &action, 8) && action.handler == (uint64_t)signalled) {
            action.handler = process->handlers[number];
            SYS(rt_sigaction, number, &action, NULL, 8);
        }
}

/* The kernel sees the program's own call first, and so judges its pointers. */
long set_action(int number, const struct action *action, struct action *old, size_t size)
{
    long result = SYS(rt_sigaction, number, action, old, size);

    if (!result && old && old->handler == (uint64_t)signalled)
        old->handler = process->handlers[number];
    if (!result && action && !process->is_native)
        wrap(number);
    return result;
}

/* Asking takes time, which a flood of signals would not leave the program. */
static bool is_worth_asking(const struct thread *thread, const greg_t *registers, int number)
{
    const uint64_t faults = 1 << SIGILL | 1 << SIGTRAP | 1 << SIGBUS | 1 << SIGFPE | 1 << SIGSEGV;
    uint64_t rip = registers[REG_RIP];
    bool is_in_call =
        rip == (uint64_t)registers[REG_RCX] || rip + 2 == (uint64_t)registers[REG_RCX];

    if (rip < UNIT || !is_ours(rip))
        return false;
    return is_in_call || faults >> (number & 63) & 1 ||
           __builtin_ia32_rdtsc() - thread->located_at > RESPITE;
}

/* Turns the registers into the program's own, where the translator can say what those are. */
static void recover(struct thread *thread, greg_t *registers)
{
    static const uint8_t of_slot[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBP, REG_RSI, REG_RDI};
    uint64_t words[2] = {registers[REG_RIP], 0};

    ask(LOCATE, words);
    thread->located_at = __builtin_ia32_rdtsc();
    registers[REG_RIP] = words[0];
    for (size_t slot = 0; slot < sizeof of_slot; slot++)
        if (words[1] >> slot & 1)
            registers[of_slot[slot]] = ((const uint64_t *)thread)[slot];
}

void start_handler(struct thread *thread, int number, struct frame *frame, uint64_t mask)
{
    struct state *state = &thread->state;
    greg_t *registers = frame->context.gregs;
    void *stopped_at = (void *)registers[REG_RIP];

    if (is_worth_asking(thread, registers, number))
        recover(thread, registers);
    if ((number == SIGILL || number == SIGFPE) && frame->info.si_addr == stopped_at)
        frame->info.si_addr = (void *)registers[REG_RIP];
    if (is_ours(registers[REG_RIP])) {
        struct longer_frame *longer = (void *)((uint8_t *)frame - sizeof *state);

        copy(&longer->frame, frame, sizeof *frame);
        copy(&longer->slots, state, sizeof *state);
        frame = &longer->frame;
        registers = frame->context.gregs;
    }
    state->rax = 0;
    state->rdi = number;
    state->rsi = (uint64_t)&frame->info;
    state->rdx = (uint64_t)&frame->flags;
    state->rsp = (uint64_t)frame;
    state->rbp = registers[REG_RBP];
    state->rbx = registers[REG_RBX];
    copy(&state->r12, &registers[REG_R12], 4 * sizeof state->r12);
    state->flags = 0;
    state->mask = mask;
    go_on_at(state, process->handlers[number]);
}

/* The handler has returned, and its restorer is about to call rt_sigreturn. */
void end_handler(struct state *state)
{
    uint64_t rsp = state->rsp;
    struct longer_frame *longer = (void *)(rsp - 8);
    greg_t *registers = longer->frame.context.gregs;

    if (is_ours(registers[REG_RIP])) {
        copy(state, &longer->slots, sizeof *state);
    } else {
        state->rax = registers[REG_RAX];
        state->rcx = registers[REG_RCX];
        go_on_at(state, registers[REG_RIP]);
        registers[REG_RIP] = state->resume;
    }
    return_from_signal(rsp);
}
