#include "flow.h"

#define BLOCKS_AHEAD 256

static bool has_erratum(const Flow *flow, unsigned erratum)
{
    return flow->events.packets.errata & erratum;
}

/* Nothing has run since the trace gave an address to start from. */
static bool is_fresh(const Flow *flow)
{
    return flow->arrival.kind == RECORD_RESUME;
}

static void turn_off(Flow *flow, RecordKind departure, bool interrupted)
{
    flow_commit(flow);
    flow->departure = (Record){departure, .word_bits = interrupted ? flow->word_bits : 0,
                               .address = flow->ip, .time = flow->time};
    flow->state = FLOW_OFF;
}

/* Take up the flow at the event's address. */
static void resume(Flow *flow)
{
    uint64_t ip = flow->event.ip;

    flow_depart(flow);
    flow->time = flow->events.clock.now;
    flow->word_bits = flow->events.word_bits;
    flow->state = FLOW_LOST;
    if (!flow->event.has_ip)
        return;
    if (flow->missing_function) { /* one gap covers a whole stay in missing code */
        const Block *block = space_find(&flow->space, ip, flow->word_bits).block;
        if (block->ending == ENDS_MISSING && block->function == flow->missing_function)
            return;
    }
    flow_move(flow, RECORD_RESUME, ip, flow->events.clock.earlier);
    flow->missing_function = 0;
    flow->state = FLOW_ON;
}

/* The trace says that it was off. BDM70 and APL12 give an address although it is. */
static void expect_off(Flow *flow)
{
    if (flow->state == FLOW_ON && is_fresh(flow))
        flow->arrival.kind = RECORD_NONE;
    else if (flow->state == FLOW_ON)
        flow_lose(flow, GAP_MISMATCH);
    flow->state = FLOW_OFF;
}

static void expect_on(Flow *flow)
{
    if (flow->state == FLOW_OFF)
        flow_lose(flow, GAP_MISMATCH);
}

/* Whether the block's last instruction is the one that turned tracing off. */
static bool disables(Flow *flow, const Block *block)
{
    const Event *event = &flow->event;

    if (!block->count)
        return false;
    if (block->ending > ENDS_CALL) /* it needs the trace, which has nothing else to say */
        return true;
    uint64_t target = direct_target(flow, flow->place, is_direct_branch(block));
    if (event->has_ip)
        return target == event->ip;
    /* SKL014: a direct branch out of the filtered range may come without its target. */
    return block->ending == ENDS_MOV_CR3 ||
           (has_erratum(flow, ERRATUM_SKL014) && is_direct_branch(block) &&
            space_is_filtered_out(&flow->space, target));
}

static void disable(Flow *flow)
{
    Walk walk = {0};
    uint64_t predicted;
    Block *block;

    while (!disables(flow, block = flow_arrive(flow)))
        if (!flow_go_on(flow, block, &walk))
            return;
    flow_execute(flow, block, block->count);
    if (block->ending == ENDS_RETURN)
        returns_pop(&flow->returns, &predicted);
    flow->system_calls += block->ending == ENDS_FAR_CALL;
    bool comes_back = block->ending == ENDS_CALL || block->ending == ENDS_INDIRECT_CALL ||
                      block->ending == ENDS_FAR_CALL || block->ending == ENDS_VM_ENTRY ||
                      block->ending == ENDS_MOV_CR3;
    turn_off(flow, comes_back ? RECORD_SUSPEND : RECORD_EXIT, false);
}

/* The last branch led out of the filtered range, and the FUP only names its target. */
static void leave_filter(Flow *flow)
{
    bool called = flow->arrival.kind == RECORD_CALL;

    if (called)
        returns_pop(&flow->returns, &flow->ip);
    flow->arrival.kind = RECORD_NONE;
    flow->place.block = NULL;
    turn_off(flow, called ? RECORD_SUSPEND : RECORD_EXIT, false);
}

static void disable_at_interrupt(Flow *flow)
{
    if (flow->event.has_ip && flow->event.ip == flow->ip && !flow->passed) {
        leave_filter(flow);
        return;
    }
    /* SKD022: a VM entry that turns tracing off has a FUP, as if it had not run. */
    if (has_erratum(flow, ERRATUM_SKD022)) {
        uint64_t ip = flow->ip + (flow->passed ? block_prefix(flow->place.block, flow->passed) : 0);
        const Block *block = space_find(&flow->space, ip, flow->word_bits).block;
        if (block->ending == ENDS_VM_ENTRY && block->count == 1) {
            disable(flow);
            return;
        }
    }
    turn_off(flow, RECORD_SUSPEND, true);
}

static void enter_handler(Flow *flow)
{
    if (!flow->event.has_ip) {
        flow_lose(flow, GAP_MISMATCH);
        return;
    }
    flow_depart(flow);
    flow_move(flow, flow->interruption == EVENT_ABORT ? RECORD_INDIRECT_JUMP : RECORD_TRAP,
              flow->event.ip, flow->ip);
    flow->word_bits = flow->events.word_bits;
}

/* Whether a block that fits lies just ahead, with no help from the trace. Nothing is run. */
static bool lies_ahead(Flow *flow, bool fits(const Flow *, const Block *, uint64_t))
{
    uint64_t ip = flow->ip;

    for (int blocks = 0; blocks < BLOCKS_AHEAD; blocks++) {
        Place place = space_find(&flow->space, ip, flow->word_bits);
        if (fits(flow, place.block, ip))
            return true;
        if (place.block->ending > ENDS_CALL)
            break;
        ip = direct_target(flow, place, is_direct_branch(place.block));
    }
    return false;
}

static bool holds_event(const Flow *flow, const Block *block, uint64_t ip)
{
    return flow->event.ip == ip || flow->event.ip - ip < block->size;
}

static bool writes_cr3(const Flow *Py_UNUSED(flow), const Block *block, uint64_t Py_UNUSED(ip))
{
    return block->ending == ENDS_MOV_CR3;
}

/* BDM64: the branch just before an abort may be logged with the wrong outcome. */
static void correct_last_branch(Flow *flow)
{
    if (!lies_ahead(flow, holds_event)) {
        flow->ip = flow->event.ip;
        flow->place.block = NULL;
    }
}

/* Run up to and including the next block with this ending. Returns its last address, or 0. */
static uint64_t pass(Flow *flow, Ending ending)
{
    Walk walk = {0};
    Block *block;

    while ((block = flow_arrive(flow))->ending != ending)
        if (!flow_go_on(flow, block, &walk))
            return 0;
    uint64_t ip = flow->ip + block_prefix(block, block->count - 1);
    flow_go_on(flow, block, &(Walk){0});
    return ip;
}

static void take_ptwrite(Flow *flow)
{
    const Event *event = &flow->event;

    if (flow->state == FLOW_LOST && event->has_ip && flow->has_branches)
        resume(flow);
    if (flow->state == FLOW_ON && event->has_ip)
        flow_reach(flow, event->ip);
    uint64_t ip = flow->state == FLOW_ON ? pass(flow, ENDS_PTWRITE) : 0;
    if (flow->output.mode == MODE_PTWRITES)
        output_log(&flow->output, (Record){RECORD_PTWRITE, .size = event->count,
                                           .address = event->has_ip ? event->ip : ip,
                                           .value = event->value, .time = flow->events.clock.now});
}

/* Run up to the address of a PSB+. Only a far branch changes the mode, so that must agree. */
static bool reach_sync(Flow *flow)
{
    if (flow_reach(flow, flow->event.ip) && flow->word_bits != flow->events.word_bits)
        flow_lose(flow, GAP_MISMATCH);
    return flow->state == FLOW_ON;
}

static void take_sync(Flow *flow)
{
    if (!flow->event.has_ip)
        expect_off(flow);
    else if (flow->state != FLOW_ON || !reach_sync(flow))
        resume(flow);
}

/* Each event first goes to the code, if the flow is on. If it is lost, before or by that, any
 * address in the event is a place to start again. That also covers SKD010 and APL11, by which
 * an overflow lacks its FUP or is followed by a stray TIP.PGD. */
static inline void answer(Flow *flow)
{
    switch (flow->event.kind) {
    case EVENT_BITS:
        flow->defers |= flow->event.count > MOST_BITS;
        expect_on(flow);
        if (flow->state == FLOW_ON)
            flow_take_bits(flow);
        break;
    case EVENT_TARGET:
        expect_on(flow);
        if (flow->state == FLOW_ON)
            (flow->interruption ? enter_handler : flow_take_target)(flow);
        /* The bits that follow a deferred TIP's branch have gone by, so it is no place to start. */
        if (flow->state == FLOW_LOST && (flow->interruption || !flow->defers))
            resume(flow);
        break;
    case EVENT_ENABLE:
        expect_off(flow);
        resume(flow);
        break;
    case EVENT_DISABLE:
        if (flow->state == FLOW_ON)
            (flow->interruption ? disable_at_interrupt : disable)(flow);
        flow->state = FLOW_OFF;
        break;
    case EVENT_ABORT:
        if (flow->state == FLOW_ON && !flow->passed && has_erratum(flow, ERRATUM_BDM64))
            correct_last_branch(flow);
        /* fall through */
    case EVENT_INTERRUPT:
    case EVENT_PASS:
        if (flow->state == FLOW_ON && flow->event.has_ip)
            flow_reach(flow, flow->event.ip);
        if (flow->state == FLOW_LOST)
            resume(flow);
        break;
    case EVENT_PAGING: /* unless it belongs to the interrupt or the far branch that comes next */
        if (flow->state == FLOW_ON && !flow->interruption && lies_ahead(flow, writes_cr3))
            pass(flow, ENDS_MOV_CR3);
        break;
    case EVENT_SYNC:
        take_sync(flow);
        break;
    case EVENT_PTWRITE:
        take_ptwrite(flow);
        break;
    case EVENT_OVERFLOW:
        flow_lose(flow, GAP_OVERFLOW);
        if (flow->has_branches)
            resume(flow);
        break;
    case EVENT_BAD:
        flow_lose(flow, GAP_BAD_PACKET);
        break;
    case EVENT_END:
        break;
    }
}

/* Close the account of the thread that has been running. The next one takes over at `ip`. */
void flow_leave_thread(Flow *flow)
{
    bool running = flow->state == FLOW_ON;

    if (running)
        turn_off(flow, RECORD_SUSPEND, false);
    flow_depart(flow);
    flow->missing_function = 0;
    if (running) {
        flow_move(flow, RECORD_RESUME, flow->ip, 0);
        flow->state = FLOW_ON;
    }
}

static Stop finish(Flow *flow)
{
    if (flow->state == FLOW_ON && flow->event.kind == EVENT_SYNC && flow->event.has_ip) {
        flow->time = flow->events.clock.now;
        reach_sync(flow);
    }
    if (flow->state == FLOW_ON && is_fresh(flow) && flow->event.kind == EVENT_END)
        expect_off(flow);
    if (flow->state == FLOW_ON)
        turn_off(flow, RECORD_SUSPEND, false);
    flow_depart(flow);
    return STOP_END;
}

Stop flow_run(Flow *flow)
{
    const Event *event = &flow->event;

    while (!output_is_full(&flow->output) && !PyErr_Occurred()) {
        if (!flow->holding)
            event_next(&flow->events, &flow->event);
        flow->holding = true;
        if (event->kind == EVENT_END || (event->kind == EVENT_SYNC && event->offset >= flow->limit))
            return finish(flow);
        if (flow->events.clock.now >= flow->until && flow->until != UINT64_MAX)
            return STOP_CONTEXT;
        flow->holding = false;
        if (flow->state != FLOW_OFF)
            flow->time = flow->events.clock.now;

        EventKind kind = event->kind;
        if (flow->has_branches || kind >= EVENT_PTWRITE)
            answer(flow);
        if (kind != EVENT_PAGING)
            flow->interruption = kind == EVENT_INTERRUPT || kind == EVENT_ABORT ? kind : 0;
    }
    return STOP_FULL;
}
