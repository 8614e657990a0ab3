/* What the agent does when a thread enters it. */
#include "agent.h"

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

static void translate(struct state *state)
{
    uint64_t words[2] = {state->target, 0};

    __sync_fetch_and_add(&control->translating, 1);
    ask(TRANSLATE, words);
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
