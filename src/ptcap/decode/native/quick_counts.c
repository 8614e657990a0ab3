/* The hot loop of coverage: from block to block, for as long as only TNT and TIP packets come.
 *
 * A branch is counted here only if another such packet follows it. Any other may say that it
 * left the filtered range, or that its target has only just been mapped, which is walk.c's work.
 */
#include "flow.h"

#define LONGEST_TIP 9

/* The packets that are left. Those from `end` on may be cut short, and are not for this loop. */
typedef struct {
    const uint8_t *at, *end;
} Ahead;

/* The size of the packet at `at`, if it is a short TNT or a TIP with an address. Otherwise 0. */
static ALWAYS_INLINE unsigned plain_size(const uint8_t *at, const uint8_t *end)
{
    if (at >= end)
        return 0;
    if (is_short_tnt(*at))
        return 1;
    unsigned size = (*at & 0x1f) == HEADER_TIP ? address_size(*at) : 0;
    return size > 1 && !may_hold_psb(at + size) ? size : 0;
}

/* Move past a branch that leaves `rest` of the bits, unless nothing plain follows. */
static ALWAYS_INLINE bool goes_on(Flow *flow, Ahead *ahead, Bits rest, Bits *bits)
{
    if (rest != NO_BITS) {
        *bits = rest;
    } else if (flow->more_count) {
        *bits = take_more_bits(flow);
    } else if (ahead->at < ahead->end && is_short_tnt(*ahead->at)) {
        flow->event.offset = ahead->at - flow->events.packets.start;
        *bits = *ahead->at++ >> 1;
    } else if (plain_size(ahead->at, ahead->end)) {
        *bits = NO_BITS;
    } else {
        return false;
    }
    return true;
}

/* A block that this flow meets often gets runs, and a counter for each. */
static void warm_up(Counts *counts, Row *row, Bits bits)
{
    block_add_run(row->block, bits);
    if (!row->runs && row->block->runs && !(row->runs = calloc(RUNS, sizeof *row->runs)))
        PyErr_NoMemory();
    counts->has_runs = true;
}

/* Where the top of the stack of returns leads, if that block is at hand. */
static ALWAYS_INLINE Place expected_return(const Returns *returns)
{
    const Block *caller = returns->depth ? returns_caller(returns) : NULL;
    Block *next = caller && caller->word_bits == 64 ? caller->next[0] : NULL;
    return (Place){next, next ? returns->ring[(returns->top - 1) % RETURNS] - next->offset : 0};
}

/* Take the TIP that is ahead for the branch that ends `block`. */
static ALWAYS_INLINE Place follow_tip(Flow *flow, const Block *block, const uint8_t *tip)
{
    PacketReader *packets = &flow->events.packets;
    uint64_t payload;

    memcpy(&payload, tip + 1, sizeof payload);
    uint64_t address = packets->last_ip = expand_address(*tip, payload, packets->last_ip);
    Place place = block->ending == ENDS_RETURN ? expected_return(&flow->returns) : (Place){0};
    bool is_expected = place.block && place.base + place.block->offset == address;
    return is_expected ? place : space_find(&flow->space, address, 64);
}

/* Go on from the flow's block, which it has arrived at, and stand at the start of another. */
void flow_count_quickly(Flow *flow, Walk *outer)
{
    PacketReader *packets = &flow->events.packets;
    Counts *counts = &flow->output.counts;
    bool can_read = !flow->holding && packets->end - packets->at > LONGEST_TIP;
    Ahead ahead = {packets->at, can_read ? packets->end - LONGEST_TIP : packets->at};
    Block *block = flow->place.block, *next;
    uint64_t base = flow->place.base, instructions = 0;
    Bits bits = flow->bits;
    Walk walk = *outer;

    if (flow->word_bits != 64 || flow->events.next_word_bits != 64)
        return;
    for (;; block = next) {
        Row *row = row_of(counts, block);
        Bits before = bits, rest = bits;

        if (row->runs && block->runs[bits].end &&
            goes_on(flow, &ahead, block->runs[before].rest, &bits)) {
            row->runs[before]++;
            instructions += block->runs[before].instructions;
            next = block->runs[before].end;
            walk.steps = walk.instructions = 0;
            continue;
        }
        if (__builtin_expect(block->ending == ENDS_CONDITIONAL, 1)) {
            if (bits == NO_BITS)
                break;
            bool taken = is_taken(&rest);
            if (!(next = block->next[taken]) || !goes_on(flow, &ahead, rest, &bits))
                break;
            if (++row->exits[taken] > WARM && block->stays >> taken & 1)
                warm_up(counts, row, before);
        } else if (block->ending <= ENDS_CALL) {
            bool taken = is_direct_branch(block);
            uint64_t ip = base + block->offset;
            if (!(next = block->next[taken]) || !walk_goes_on(&walk, ip, block->count))
                break;
            if (block->ending == ENDS_CALL)
                returns_push(&flow->returns, ip + block->size, block);
            row->exits[taken]++;
            instructions += block->count;
            continue;
        } else {
            uint64_t after = base + block->offset + block->size, ignored;
            Place place;

            if (bits == NO_BITS) {
                const uint8_t *tip = ahead.at, *following = tip + address_size(*tip);
                if (!has_edges(block) || !plain_size(following, ahead.end))
                    break;
                place = follow_tip(flow, block, tip);
                ahead.at = following;
                goes_on(flow, &ahead, NO_BITS, &bits);
            } else if (block->ending != ENDS_RETURN ||
                       !(place = expected_return(&flow->returns)).block || !is_taken(&rest) ||
                       !goes_on(flow, &ahead, rest, &bits)) {
                break;
            }
            if (block->ending == ENDS_RETURN)
                returns_pop(&flow->returns, &ignored);
            else if (block->ending == ENDS_INDIRECT_CALL)
                returns_push(&flow->returns, after, block);
            next = place.block;
            base = place.base;
            row->others++;
            count_edge(counts, block, next, base + next->offset != after);
        }
        instructions += block->count;
        walk.steps = walk.instructions = 0;
    }
    if (instructions)
        flow->passed = 0;
    packets->at = ahead.at;
    flow->output.instructions += instructions;
    flow->function = block->function;
    flow->bits = bits;
    flow->place = (Place){block, base};
    flow->ip = base + block->offset;
    *(bits == NO_BITS ? &flow->walked : outer) = walk;
}
