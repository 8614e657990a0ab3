#include "stacks.h"

#include <stdlib.h>

static bool make_room(struct pointers *out, size_t more)
{
    if (out->count + more <= out->capacity)
        return true;
    size_t capacity = 2 * out->capacity + more;
    uint64_t *words = realloc(out->words, capacity * sizeof *words);

    if (words)
        *out = (struct pointers){words, out->count, capacity, out->failed};
    out->failed |= !words;
    return words;
}

/* With the slots from `top` down to just above `told`. */
static void put_record(struct pointers *out, const struct call *told, const struct call *top,
                       uint64_t offset, uint32_t pointer)
{
    if (!make_room(out, 2 + (top - told)))
        return;
    out->words[out->count++] = POINTER_HEAD | offset;
    out->words[out->count++] = pointer;
    for (; top > told; top--)
        out->words[out->count++] = (top->address & 0x7fffffff) << 32 | top->slot;
}

void note_irregular(struct pointers *out, struct call *base, const struct call *top,
                    uint64_t offset, uint32_t pointer)
{
    const struct call *told = base;

    for (const struct call *call = base + 1; call <= top; call++) {
        if (call->jump) {
            put_record(out, told, call, call->jump >> 16, call->slot - (call->jump & 0xffff));
            told = call;
        }
    }
    put_record(out, told, top, offset, pointer);
    *base = base_at(pointer);
}
