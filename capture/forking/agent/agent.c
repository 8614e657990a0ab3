/* What the agent does when a thread enters it. */
#include "agent.h"

#include <time.h>

#include "../../../src/ptcap/decode/native/edge_hash.h"

void set_up(struct thread *thread)
{
    thread->self = thread;
    thread->mixer = EDGE_MIXER;
    thread->counters = HOME;
    thread->miss = miss;
    thread->go_to = go_to;
    thread->gate = gate;
    open_gates(thread);
}

/* Arriving there is no edge. */
void go_on_at(struct state *state, uint64_t ip)
{
    state->target = ip;
    state->source = 0;
    state->resume = (uint64_t)(process->is_native ? jump : look_up);
}

/* Prepares for a thread to run the program's own code from now on, uncounted. */
void give_up(void)
{
    control->is_lost = true;
    process->is_native = true;
    unwrap_handlers();
}

/* Nanoseconds, or 0 where a sandbox may forbid the call. */
static uint64_t now(void)
{
    struct timespec time = {0, 0};

    if (!process->is_confined)
        SYS(clock_gettime, CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* On a busy machine, the wait for a CPU is far longer than the supervisor's own work. */
static void translate(struct state *state)
{
    uint64_t words[2] = {state->target, 0}, start = now();

    __sync_fetch_and_add(&control->translating, 1);
    ask(TRANSLATE, words);
    uint64_t end = now();

    __sync_fetch_and_add(&control->helped_ns, start && end ? end - start : words[1]);
    __sync_fetch_and_sub(&control->translating, 1);
    state->resume = (uint64_t)(words[0] == TRANSLATED ? look_up : jump);
    if (words[0] == UNTRANSLATABLE)
        give_up();
}

void entered(struct thread *thread)
{
    struct state *state = &thread->state;

    if (state->resume == REASON_START) {
        set_up(thread);
        serve(state);
    } else if (state->resume == REASON_GATE) {
        take_system_call(thread);
    } else if (state->target == (uint64_t)returned) {
        call_again(state);
    } else {
        translate(state);
    }
}
