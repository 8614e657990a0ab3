/*
 * Notes the stack pointer at each irregular branch: a return to elsewhere than its call, or a jump
 * that leaves its frame. The PT has no place for that, so it goes into a file beside the stream,
 * which the decoder's pointers.h specifies. The decoder works out what it means.
 *
 * Only the calls since the last such branch are kept here. They go out with the next, and a return
 * from an older one counts as irregular too.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define POINTER_HEAD (1ull << 63)
#define LARGEST_FRAME \
    0xffff              /* in which a jump is thought to stay, unless the frame never returns */
#define BASE_FRAME 4096 /* the same, where the call is not known */

struct call {
    uint64_t address; /* to which it returns */
    uint64_t slot;    /* the low half of where that lies */
    uint64_t jump; /* the offset of its first jump << 16 | how far below the slot that left rsp */
};

struct pointers {
    uint64_t *words; /* for the caller to free */
    size_t count, capacity;
    bool failed;
};

/* Writes a record, and forgets the calls above `base`. */
void note_irregular(struct pointers *out, struct call *base, const struct call *top,
                    uint64_t offset, uint32_t pointer);

/* The base stands for all older calls. No return fits it. */
static inline struct call base_at(uint32_t pointer)
{
    return (struct call){0, POINTER_HEAD | pointer, 0};
}

static inline bool is_regular_return(const struct call *top, uint64_t target, uint32_t pointer)
{
    return top->address == target && top->slot == (uint32_t)(pointer - sizeof target);
}

/* A jump table's jump looks like a switch to a stack just below, so it is kept in case it was. */
static inline bool is_regular_jump(struct call *top, uint64_t offset, uint32_t pointer)
{
    uint32_t below = (uint32_t)top->slot - pointer;

    if (top->slot & POINTER_HEAD)
        return below + BASE_FRAME <= 2 * BASE_FRAME;
    if (below > LARGEST_FRAME)
        return false;
    if (!below || !top->jump)
        top->jump = below ? offset << 16 | below : 0;
    return true;
}
