/* A block that ran, as one word. It means something only while the block's graph lives. */
#pragma once

#include "graph.h"

typedef uint64_t BlockStep;

enum {
    STEP_GAP = 0,
    STEP_COUNT = (1 << 15) - 1, /* the instructions of it that ran */
    /* It ends in a near branch, and the step before fell or jumped to it within its function. Not
     * every such step says so. */
    STEP_GOES_ON = 1 << 15,
};

static inline BlockStep step_of(const Block *block, unsigned count)
{
    return (uintptr_t)block << 16 | count;
}

static inline const Block *block_of(BlockStep step)
{
    return (const Block *)(step >> 16);
}
