/* Follows the code through one piece of trace.
 *
 * Code is only ever run in order to reach an event, so every instruction counted has a packet
 * after it to vouch for it. walk.c moves through the code, and flow.c answers the events.
 */
#pragma once

#include "event.h"
#include "output.h"
#include "pointers.h"
#include "space.h"

#define RETURNS 64

/* The processor's own stack of return addresses, which lets it compress a RET to one bit. */
typedef struct {
    uint64_t ring[RETURNS];
    Block *callers[RETURNS]; /* the block of each call, while the code is unchanged, or NULL */
    unsigned top, depth;
    uint64_t borrowed; /* pops that reached below the start of the piece */
    bool severed;      /* nothing from before the piece is left */
    bool wanting;      /* a compressed return needed something from before the piece */
} Returns;

/* A stretch of code that needs nothing from the trace. One that is endless, because it loops (as
 * Brent's method finds) or passes this many instructions, cannot be what ran. */
#define LONGEST_WALK (1 << 20)
typedef struct {
    uint64_t steps, mark, instructions;
} Walk;

typedef enum { FLOW_OFF, FLOW_ON, FLOW_LOST } FlowState;
typedef enum { STOP_END, STOP_FULL, STOP_CONTEXT } Stop;

typedef struct {
    EventReader events;
    Event event;
    bool holding;   /* `event` has been read, but not answered */
    uint64_t limit; /* a PSB from here on belongs to the next piece */
    uint64_t until; /* the time at which the thread or its mappings may change, or UINT64_MAX */
    bool has_branches;
    uint64_t system_calls; /* that turned tracing off */

    Bits bits;
    uint64_t more_bits; /* of a long TNT */
    unsigned more_count;
    bool defers; /* this processor sends some TIPs after the bits of later branches */

    FlowState state;
    EventKind interruption; /* the event before this one, if that was INTERRUPT or ABORT */
    uint64_t ip, time, function, missing_function;
    unsigned word_bits;
    Place place;     /* of `ip`; the block is NULL until it is looked up */
    unsigned passed; /* instructions of that block that are known to have run */
    Walk walked;     /* so far, towards the branch of the TIP that comes next */

    /* How execution came to `ip`, and how it then left the trace. Both are held back until the
     * trace goes on, since code is often mapped only after the branch to it. */
    Record arrival, departure;
    Block *source;
    bool taken;

    Pointers pointers;
    const uint64_t *pointer; /* what they have for the arrival, or NULL */

    Returns returns;
    Space space;
    Output output;
} Flow;

/* walk.c */
Block *flow_arrive(Flow *flow);
void flow_execute(Flow *flow, Block *block, unsigned count);
void flow_commit(Flow *flow);
void flow_depart(Flow *flow);
void flow_lose(Flow *flow, GapCause cause);
bool flow_go_on(Flow *flow, Block *block, Walk *walk);
bool flow_reach(Flow *flow, uint64_t ip);
void flow_take_bits(Flow *flow);
void flow_take_target(Flow *flow);

/* quick.c */
void flow_step_quickly(Flow *flow, Walk *walk);
void flow_go_quickly(Flow *flow, Walk *walk);

/* quick_counts.c */
void flow_count_quickly(Flow *flow, Walk *walk);

/* flow.c */
Stop flow_run(Flow *flow);
void flow_leave_thread(Flow *flow);

/* Pass a block at `ip`, unless that shows the walk to be endless. */
static inline bool walk_goes_on(Walk *walk, uint64_t ip, unsigned instructions)
{
    if ((walk->steps && ip == walk->mark) || walk->instructions + instructions > LONGEST_WALK)
        return false;
    walk->mark = walk->steps & (walk->steps - 1) ? walk->mark : ip;
    walk->instructions += instructions;
    walk->steps++;
    return true;
}

static inline void returns_push(Returns *returns, uint64_t address, Block *caller)
{
    returns->callers[returns->top % RETURNS] = caller;
    returns->ring[returns->top++ % RETURNS] = address;
    if (returns->depth < RETURNS)
        returns->depth++;
    else
        returns->severed = true;
}

static inline bool returns_pop(Returns *returns, uint64_t *address)
{
    if (!returns->depth) {
        returns->borrowed++;
        return false;
    }
    returns->depth--;
    *address = returns->ring[--returns->top % RETURNS];
    return true;
}

static inline Block *returns_caller(const Returns *returns)
{
    return returns->callers[(returns->top - 1) % RETURNS];
}

/* The next few of a long TNT's. */
static inline Bits take_more_bits(Flow *flow)
{
    unsigned count = flow->more_count < MOST_BITS ? flow->more_count : MOST_BITS;
    flow->more_count -= count;
    return 1u << count | (flow->more_bits >> flow->more_count & ((1u << count) - 1));
}

static inline uint64_t direct_target(const Flow *flow, Place place, bool taken)
{
    uint64_t offset = taken ? place.block->target : place.block->offset + place.block->size;
    return flow->word_bits == 64 ? place.base + offset : (uint32_t)(place.base + offset);
}

static inline bool is_direct_branch(const Block *block)
{
    return block->ending == ENDS_JUMP || block->ending == ENDS_CALL;
}

static inline void flow_move(Flow *flow, RecordKind kind, uint64_t ip, uint64_t return_address)
{
    flow->arrival = (Record){kind, .return_address = return_address, .time = flow->time};
    flow->ip = ip;
    flow->place.block = flow->source = NULL;
    flow->pointer = NULL;
}
