#include "flow.h"

static void announce_pointer(Flow *flow, const Record *arrival)
{
    const uint64_t *word = flow->pointer;

    output_irregular(&flow->output,
                     &(Record){RECORD_POINTER, .pointer = word[1], .offset = *word ^ POINTER_HEAD,
                               .time = arrival->time});
    for (word += 2; word < flow->pointers.end && !(*word & POINTER_HEAD); word++)
        output_log(&flow->output, (Record){RECORD_SLOT, .pointer = *word,
                                           .return_address = *word >> 32, .time = arrival->time});
    output_irregular(&flow->output, arrival);
}

/* An inlined call begins where its first instruction runs, unless a loop of its own led there. */
static void announce_scopes(Flow *flow, const Block *block, bool is_jump)
{
    const Block *source = is_jump ? flow->source : NULL;
    const Scope *before = source ? source->scopes : NULL;
    bool is_back = source && flow->taken && source->offset >= block->offset;

    if (source && source->scope == block->scope && !(block->flags & BLOCK_OPENS) && !flow->pointer)
        return;
    for (size_t level = 0;; level++) {
        const Scope *scope = &block->scopes[level];
        before = before && before->function && before->copy == scope->copy ? before + 1 : NULL;
        bool called = scope->is_entry && block->flags & BLOCK_OPENS &&
                      flow->arrival.kind != RECORD_RESUME && !(before && is_back);
        output_transfer(&flow->output, &(Record){RECORD_INLINED, .flags = called ? BLOCK_ENTRY : 0,
                                                 .copy = scope->copy, .function = scope->function,
                                                 .level = level, .time = flow->arrival.time});
        if (!scope->function)
            return;
    }
}

static ALWAYS_INLINE void announce_arrival(Flow *flow, Block *block)
{
    Record *arrival = &flow->arrival;
    bool is_jump = arrival->kind == RECORD_JUMP || arrival->kind == RECORD_INDIRECT_JUMP;

    if (follows_stack(&flow->output)) {
        if (!is_jump || block->function != flow->function || flow->pointer) {
            arrival->flags = block->flags;
            arrival->address = flow->ip;
            arrival->function = block->function;
            if (flow->pointer)
                announce_pointer(flow, arrival);
            else
                output_transfer(&flow->output, arrival);
        }
        if (block->scopes)
            announce_scopes(flow, block, is_jump);
    } else if (flow->output.mode == MODE_COVERAGE && flow->source) {
        count_edge(&flow->output.counts, flow->source, block, flow->taken);
    }
    arrival->kind = RECORD_NONE;
    flow->function = block->function;
}

static inline Block *arrive(Flow *flow)
{
    if (!flow->place.block)
        flow->place = space_find(&flow->space, flow->ip, flow->word_bits);
    if (flow->arrival.kind)
        announce_arrival(flow, flow->place.block);
    return flow->place.block;
}

/* The block at `ip`, with the way there accounted for. */
Block *flow_arrive(Flow *flow)
{
    return arrive(flow);
}

static inline void execute(Flow *flow, Block *block, unsigned count)
{
    if (!follows_stack(&flow->output))
        output_instructions(&flow->output, block, flow->ip, count, flow->time);
    flow->output.instructions += count;
    flow->passed = 0;
}

void flow_execute(Flow *flow, Block *block, unsigned count)
{
    execute(flow, block, count);
    flow->ip += block_prefix(block, count);
    flow->place.block = NULL;
}

/* Account for the part of the block that is known to have run, and stand just after it. */
void flow_commit(Flow *flow)
{
    if (flow->passed)
        flow_execute(flow, flow->place.block, flow->passed);
}

/* Account for everything that is held back. */
void flow_depart(Flow *flow)
{
    flow_commit(flow);
    if (flow->arrival.kind)
        arrive(flow);
    if (flow->departure.kind && follows_stack(&flow->output))
        output_transfer(&flow->output, &flow->departure);
    flow->departure.kind = RECORD_NONE;
}

void flow_lose(Flow *flow, GapCause cause)
{
    flow_depart(flow);
    output_irregular(&flow->output, &(Record){RECORD_GAP, .cause = cause,
                                              .address = flow->state == FLOW_ON ? flow->ip : 0,
                                              .offset = flow->event.offset, .time = flow->time});
    flow->missing_function = cause == GAP_MISSING_CODE ? flow->function : 0;
    flow->state = FLOW_LOST;
    flow->bits = NO_BITS;
    flow->more_count = flow->returns.depth = 0;
    flow->returns.severed = true;
}

/* Run the whole block, whose last instruction leads to `ip`. */
static inline void branch(Flow *flow, Block *block, RecordKind kind, uint64_t ip)
{
    uint64_t next = flow->ip + block->size;

    execute(flow, block, block->count);
    if (kind == RECORD_CALL)
        returns_push(&flow->returns, next, block);
    flow_move(flow, kind, ip, next);
    flow->source = block;
    flow->taken = ip != next;
}

static inline void branch_directly(Flow *flow, Block *block, bool taken)
{
    branch(flow, block, block->ending == ENDS_CALL ? RECORD_CALL : RECORD_JUMP,
           direct_target(flow, flow->place, taken));
    flow->place.block = block_next(block, taken);
}

static inline bool go_on(Flow *flow, Block *block, Walk *walk)
{
    if (block->ending > ENDS_CALL || !walk_goes_on(walk, flow->ip, block->count)) {
        flow_lose(flow, block->ending == ENDS_MISSING ? GAP_MISSING_CODE
                        : block->count                ? GAP_MISMATCH
                                                      : GAP_BAD_INSTRUCTION);
        return false;
    }
    branch_directly(flow, block, is_direct_branch(block));
    return true;
}

/* Run a block that needs nothing from the trace. Any other is in the way, and loses the flow. */
bool flow_go_on(Flow *flow, Block *block, Walk *walk)
{
    return go_on(flow, block, walk);
}

/* Run up to the instruction at `ip`. The block that holds it is left whole, with `passed` set. */
bool flow_reach(Flow *flow, uint64_t ip)
{
    for (Walk walk = {0}; flow->ip != ip || flow->passed;) {
        Block *block = arrive(flow);
        uint64_t at = flow->ip;
        for (unsigned index = 0; index < block->count; at += block->lengths[index++]) {
            if (at == ip && index >= flow->passed) {
                flow->passed = index;
                return true;
            }
        }
        if (!go_on(flow, block, &walk))
            return false;
    }
    return true;
}

static void branch_to_target(Flow *flow, Block *block)
{
    static const RecordKind KINDS[] = {
        [ENDS_RETURN] = RECORD_RETURN,      [ENDS_INDIRECT_JUMP] = RECORD_INDIRECT_JUMP,
        [ENDS_INDIRECT_CALL] = RECORD_CALL, [ENDS_FAR_JUMP] = RECORD_JUMP,
        [ENDS_FAR_CALL] = RECORD_TRAP,      [ENDS_FAR_RETURN] = RECORD_UNTRAP,
        [ENDS_VM_ENTRY] = RECORD_TRAP,
    };
    uint64_t predicted;

    if (!flow->event.has_ip) {
        flow_lose(flow, GAP_MISMATCH);
        return;
    }
    if (block->ending == ENDS_RETURN)
        returns_pop(&flow->returns, &predicted);
    branch(flow, block, KINDS[block->ending], flow->event.ip);
    flow->pointer = pointers_find(&flow->pointers, flow->event.offset);
    flow->word_bits = flow->events.word_bits;
}

static inline bool needs_target(const Block *block)
{
    return block->ending >= ENDS_RETURN && block->ending <= ENDS_VM_ENTRY;
}

void flow_take_target(Flow *flow)
{
    Walk walk = flow->walked;
    Block *block;

    flow->walked = (Walk){0};
    while (!needs_target(block = arrive(flow)))
        if (!go_on(flow, block, &walk))
            return;
    branch_to_target(flow, block);
}

/* The processor may fill a TNT packet before it sends the TIP of a branch in the midst of it. */
static void take_deferred_target(Flow *flow, Block *block)
{
    event_next(&flow->events, &flow->event);
    if (flow->event.kind == EVENT_TARGET) {
        flow->defers = true;
        branch_to_target(flow, block);
        return;
    }
    flow->holding = true;
    if (flow->event.kind == EVENT_END || flow->event.kind == EVENT_OVERFLOW)
        flow->bits = NO_BITS, flow->more_count = 0;
    else
        flow_lose(flow, GAP_MISMATCH);
}

static inline void take_compressed_return(Flow *flow, Block *block)
{
    uint64_t address;

    if (!is_taken(&flow->bits)) {
        flow_lose(flow, GAP_MISMATCH);
    } else if (returns_pop(&flow->returns, &address)) {
        Block *caller = flow->returns.callers[flow->returns.top % RETURNS];
        if (caller) /* for flow_go_quickly to find next time */
            block_next(caller, false);
        branch(flow, block, RECORD_RETURN, address);
    } else {
        /* The bit shows that it ran, but not where it led. The gap is at the RET. */
        flow_execute(flow, block, block->count);
        flow->ip -= block->lengths[block->count - 1];
        flow->returns.wanting |= !flow->returns.severed;
        flow_lose(flow, GAP_UNKNOWN_RETURN);
    }
}

static inline void go_quickly(Flow *flow, Walk *walk)
{
    if (flow->output.mode == MODE_COVERAGE)
        flow_count_quickly(flow, walk);
    else if (flow->output.mode == MODE_STEPS)
        flow_step_quickly(flow, walk);
    else
        flow_go_quickly(flow, walk);
}

/* Use up the bits of the event, and of the short TNT packets straight after it. */
void flow_take_bits(Flow *flow)
{
    bool is_quick = flow->output.mode != MODE_ADDRESSES && flow->output.mode != MODE_BLOCKS;
    Walk walk = {0};

    flow->more_bits = flow->event.value;
    flow->more_count = flow->event.count;
    for (flow->bits = take_more_bits(flow); flow->bits != NO_BITS;) {
        Block *block = arrive(flow);
        if (is_quick) {
            go_quickly(flow, &walk);
            if (flow->bits == NO_BITS)
                return;
            block = flow->place.block;
        }
        if (block->ending == ENDS_CONDITIONAL) {
            branch_directly(flow, block, is_taken(&flow->bits));
        } else if (block->ending == ENDS_RETURN) {
            take_compressed_return(flow, block);
        } else if (needs_target(block)) {
            take_deferred_target(flow, block);
        } else {
            go_on(flow, block, &walk);
            continue;
        }
        walk = (Walk){0};
        if (flow->bits == NO_BITS)
            flow->bits = take_more_bits(flow);
    }
}
