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

/* Where a compressed return leads, or NULL. That is looked at only once the trace goes on. */
static ALWAYS_INLINE Block *return_site(const Flow *flow, Bits *bits)
{
    const Block *caller = flow->returns.depth ? returns_caller(&flow->returns) : NULL;

    if (!is_taken(bits) || !caller || caller->word_bits != 64 ||
        (*bits == NO_BITS && !flow->more_count && !has_short_tnt(flow)))
        return NULL;
    return caller->next[0];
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
    } else if (!output->suspension.kind) {
        APPEND(&output->log, Record, kind, .flags = block->flags, .address = address,
               .function = function, .return_address = return_address,
               .instructions = output->instructions, .time = flow->time);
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
    Block *block = flow->place.block, *next;
    const bool follows_calls = follows_stack(output) && !block->scopes && flow->word_bits == 64;
    uint64_t base = flow->place.base, before = output->instructions, instructions = before;
    Bits bits = flow->bits;
    Walk walk = *outer;

    for (;; block = next) {
        const Run *run = block->runs ? &block->runs[bits] : NULL;
        Bits rest = bits;

        if (run && run->end) {
            instructions += run->instructions;
            next = run->end;
            rest = run->rest;
        } else if (block->ending == ENDS_CONDITIONAL) {
            bool taken = is_taken(&rest);
            if (!(block->stays >> taken & 1))
                break;
            if (++block->heat > HOT)
                block_add_run(block, bits);
            instructions += block->count;
            next = block->next[taken];
        } else if (block->ending <= ENDS_CALL) {
            bool is_call = block->ending == ENDS_CALL, taken = is_direct_branch(block);
            uint64_t ip = base + block->offset;
            next = block->next[taken];
            if (!(is_call ? follows_calls && next : block->stays >> taken & 1) ||
                !walk_goes_on(&walk, ip, block->count))
                break;
            instructions += block->count;
            if (is_call) {
                returns_push(&flow->returns, ip + block->size, block);
                output->instructions = instructions;
                transfer(flow, RECORD_CALL, next, base, ip + block->size);
            }
            continue;
        } else if (block->ending == ENDS_RETURN && follows_calls) {
            uint64_t address = 0;
            if (!(next = return_site(flow, &rest)))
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

/* The same for MODE_STEPS, which has no use for runs or for the stack. */
void flow_step_quickly(Flow *flow, Walk *walk)
{
    enum { LOT = 1024 };
    BlockStep steps[LOT], *out = steps, goes_on = 0;
    Block *block = flow->place.block, *next;
    uint64_t base = flow->place.base, instructions = 0;
    Bits bits = flow->bits;

    for (; bits != NO_BITS && out < steps + LOT && flow->word_bits == 64; block = next) {
        bool taken = is_direct_branch(block), stays = false;
        uint64_t ip = base + block->offset;
        Bits rest = bits;

        if (block->ending == ENDS_CONDITIONAL) {
            if (!(next = block->next[taken = is_taken(&rest)]))
                break;
            stays = block->stays >> taken & 1;
        } else if (block->ending <= ENDS_CALL) {
            if (!(next = block->next[taken]) || !walk_goes_on(walk, ip, block->count))
                break;
            if (block->ending == ENDS_CALL)
                returns_push(&flow->returns, ip + block->size, block);
            else
                stays = block->stays >> taken & 1;
            goes_on *= taken;
        } else if (block->ending == ENDS_RETURN && (next = return_site(flow, &rest))) {
            returns_pop(&flow->returns, &base);
            base -= next->offset;
        } else {
            break;
        }
        *out++ = step_of(block, block->count) | goes_on;
        goes_on = stays * STEP_GOES_ON;
        instructions += block->count;
        if (rest != bits) {
            *walk = (Walk){0};
            bits = rest == NO_BITS ? next_bits(flow) : rest;
        }
    }
    if (out == steps)
        return;
    buffer_append(&flow->output.bulk, steps, (out - steps) * sizeof *out);
    flow->passed = 0;
    flow->output.instructions += instructions;
    flow->function = block->function;
    flow->bits = bits;
    flow->place = (Place){block, base};
    flow->ip = base + block->offset;
}
