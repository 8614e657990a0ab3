/* The stack pointers that a software recording keeps beside a stream. This is part of the session
 * format.
 *
 * There is a record after each return that does not go back to its call, each indirect jump that
 * may leave its frame, and each return from a call that is older than the last such branch. Each of
 * these is a TIP in the stream. There are none with --filter. A record is little-endian 64-bit
 * words:
 *
 *     head     bit 63, and the TIP's offset in the stream's file
 *     pointer  the low 32 bits of rsp after the branch
 *     slots    one for each call since the last record that is still open, newest first: the low
 *              31 bits of its return address << 32, and the low 32 bits of where that lies
 */
#pragma once

#include "containers.h"

#define POINTER_HEAD (1ull << 63)
#define SLOT_CHECK_MASK 0x7fffffff

/* Bytes of a stream's file that are part of a piece. */
typedef struct {
    uint64_t offset, size;
} Extent;

typedef struct {
    const uint64_t *at, *end;
    const Extent *extent, *last; /* those that the piece has yet to pass */
    uint64_t passed;             /* the bytes before them */
} Pointers;

static inline const uint64_t *next_head(const uint64_t *at, const uint64_t *end)
{
    while (at < end && !(*at & POINTER_HEAD))
        at++;
    return at;
}

static inline void pointers_init(Pointers *pointers, const void *data, size_t size,
                                 const Extent *extents, size_t extents_size)
{
    if (extents_size < sizeof(Extent))
        return;
    const uint64_t *low = data, *end = low + size / sizeof *low, *high = end;

    while (low < high) {
        const uint64_t *middle = low + (high - low) / 2, *head = next_head(middle, high);
        if (head < high && (*head ^ POINTER_HEAD) < extents->offset)
            low = head + 1;
        else
            high = middle;
    }
    *pointers = (Pointers){next_head(low, end), end, extents,
                           extents + extents_size / sizeof(Extent) - 1, 0};
}

/* The head for the TIP at `offset` in the piece, or NULL. Offsets must not fall. */
static inline const uint64_t *pointers_find(Pointers *pointers, uint64_t offset)
{
    if (pointers->at == pointers->end)
        return NULL;
    while (pointers->extent < pointers->last && offset - pointers->passed >= pointers->extent->size)
        pointers->passed += pointers->extent++->size;
    offset += pointers->extent->offset - pointers->passed;
    while (pointers->end - pointers->at > 1 && (*pointers->at ^ POINTER_HEAD) <= offset) {
        const uint64_t *head = pointers->at;
        pointers->at = next_head(head + 1, pointers->end);
        if ((*head ^ POINTER_HEAD) == offset && pointers->at > head + 1)
            return head;
    }
    return NULL;
}
