/* What a piece counted between two records of its log, on frames of its own.
 *
 * In the bulk data, a Summary is followed by its totals, its nodes and the frames still open.
 */
#pragma once

#include "regular.h"

typedef struct {
    uint64_t totals, nodes, frames;
} Summary;

/* Write out and forget all that `stack` has. Returns false if that is nothing but what ran in the
 * frame below. If the thread `goes_on` with no transfer, it keeps its inlined frames. */
bool summary_write(Stack *stack, Buffer *bulk, bool goes_on);
/* Add one to the whole stack, whose thread ran so many instructions `before` the summary's log. */
void summary_apply(Stack *stack, const char *summary, size_t size, uint64_t before);
