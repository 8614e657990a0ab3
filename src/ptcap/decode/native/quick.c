/* The hot loop: the usual ways from block to block, for the modes that need not hear of each.
 *
 * It keeps its state in registers, and leaves whatever is out of the ordinary to walk.c.
 */
#include "flow.h"

/* Short TNT packets mostly follow each other, and need none of the packet reader's work. */
static ALWAYS_INLINE bool has_short_tnt(const Flow *flow)
{
    const PacketReader *packets = &flow->events.packets;
    return !flow->holding && packets->at < packets->end && is_short_tnt(*packets->at) &&
           !output_is_full(&flow->output);
}

static ALWAYS_INLINE Bits next_bits(Flow *flow)
{
    PacketReader *packets = &flow->events.packets;

    if (flow->more_count)
        return take_more_bits(flow);
    if (!has_short_tnt(flow))
        return NO_BITS;
    flow->event.offset = packets->at - packets->start;
    return *packets->at++ >> 1;
}

/* As output_transfer, for a call or a return, without a record unless it must be logged. */
static ALWAYS_INLINE void transfer(Flow *flow, RecordKind kind, const Block *block, uint64_t base,
                                   uint64_t return_address)
{
    Output *output = &flow->output;
    uint64_t address = base + block->offset, function = flow->function = block->function;

    if (output->mode > MODE_CALLS) {
        stack_advance(&output->stack, output->instructions, flow->time);
        if (kind == RECORD_CALL
                ? follow_plain_call(&output->stack, function, block->flags, return_address)
                : follow_plain_return(&output->stack, function, address))
            return;
    }
    output_irregular(output, &(Record){kind, .flags = block->flags, .address = address,
                                       .function = function, .return_address = return_address,
                                       .time = flow->time});
}

/* Go on from the flow's block, which it has arrived at, and stand at the start of another. */
void flow_go_quickly(Flow *flow, Walk *outer)
{
    Output *output = &flow->output;
    const bool counts_runs = output->mode == MODE_COVERAGE;
    Block *block = flow->place.block, *next;
    const bool follows_calls = follows_stack(output) && !block->scopes && flow->word_bits == 64;
    uint64_t base = flow->place.base, before = output->instructions, instructions = before;
    Bits bits = flow->bits;
    Walk walk = *outer;

    for (;; block = next) {
        const Run *run = block->runs ? &block->runs[bits] : NULL;
        Bits rest = bits;

        if (run && run->end) {
            if (counts_runs)
                ++*table_at(&output->runs, (uintptr_t)block, bits);
            instructions += run->instructions;
            next = run->end;
            rest = run->rest;
        } else if (block->ending == ENDS_CONDITIONAL) {
            bool taken = is_taken(&rest);
            if (!(block->stays >> taken & 1))
                break;
            if (++block->heat > (counts_runs ? WARM : HOT))
                block_add_run(block, bits);
            if (counts_runs)
                break;
            instructions += block->count;
            next = block->next[taken];
        } else if (block->ending <= ENDS_CALL) {
            bool is_call = block->ending == ENDS_CALL, taken = is_direct_branch(block);
            uint64_t ip = base + block->offset;
            next = block->next[taken];
            if (!(is_call ? follows_calls && next : !counts_runs && block->stays >> taken & 1) ||
                !walk_goes_on(&walk, ip, block->count))
                break;
            instructions += block->count;
            if (is_call) {
                returns_push(&flow->returns, ip + block->size, block);
                output->instructions = instructions;
                transfer(flow, RECORD_CALL, next, base, ip + block->size);
            }
            continue;
        } else if (block->ending == ENDS_RETURN && follows_calls && flow->returns.depth) {
            /* What a return leads to is looked at only once the trace goes on. */
            const Block *caller = returns_caller(&flow->returns);
            uint64_t address = 0;
            if (!is_taken(&rest) || !caller || !(next = caller->next[0]) ||
                caller->word_bits != 64 ||
                (rest == NO_BITS && !flow->more_count && !has_short_tnt(flow)))
                break;
            returns_pop(&flow->returns, &address);
            output->instructions = instructions += block->count;
            uint64_t after = base + block->offset + block->size;
            base = address - next->offset;
            transfer(flow, RECORD_RETURN, next, base, after);
        } else {
            break;
        }
        walk = (Walk){0};
        if ((bits = rest) == NO_BITS && (bits = next_bits(flow)) == NO_BITS) {
            block = next;
            break;
        }
    }
    if (instructions != before)
        flow->passed = 0;
    output->instructions = instructions;
    flow->bits = bits;
    flow->place = (Place){block, base};
    flow->ip = base + block->offset;
    *outer = walk;
}
