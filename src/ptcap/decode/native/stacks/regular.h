/* Calls, returns to where they came from, tail calls and inlined calls. */
#pragma once

#include "stack.h"

/* Further tail calls of one call take each other's place. */
#define MOST_TAIL_CALLS 16

static inline Frame frame_for(const Record *transfer, FrameKind kind, uint64_t return_address)
{
    return (Frame){transfer->function, .return_address = return_address, .flags = transfer->flags,
                   .kind = kind};
}

static inline bool is_entry(const Record *transfer)
{
    return transfer->flags & BLOCK_ENTRY;
}

/* The function that was reached takes the place of `frame`, and returns where that would have. */
static inline void replace(Stack *stack, const Frame *frame, const Record *transfer, bool called)
{
    Frame old = pop_from(stack, frame);
    Frame new = frame_for(transfer, old.kind ? old.kind : FRAME_ASSUMED, old.return_address);

    new.slot = old.slot;
    new.began = old.began;
    new.flags |= old.flags & FRAME_GUESSED;
    push(stack, new, called);
}

/* Go back into `frame`, which keeps its inlined calls. */
static inline void unwind_to(Stack *stack, const Frame *frame)
{
    while (frame < top(stack) && frame[1].kind == FRAME_INLINED)
        frame++;
    pop_to(stack, frame);
}

/* The loader, which nothing called, ends with an indirect jump to the program. */
static inline bool is_start_of_program(const Stack *stack, const Record *jump)
{
    const Frame *call = call_of(top(stack));

    return call->kind == FRAME_ASSUMED && call == stack->frames + 1 && !stack->has_switched &&
           jump->kind == RECORD_INDIRECT_JUMP && !(running(top(stack))->flags & BLOCK_STUB);
}

/* A function includes what it jumps to. Once such jumps have come round to a function again, the
 * others in the loop take turns just above it, so that they stay few however long it goes on. */
static inline void follow_jump(Stack *stack, const Record *jump)
{
    Frame *from = running(top(stack));
    bool was_binder = from->flags & BLOCK_BINDER;
    uint64_t site = jump->return_address;
    unsigned count = 0;

    if (is_start_of_program(stack, jump)) {
        replace(stack, call_of(from), jump, is_entry(jump));
        return;
    }
    if (from->flags & BLOCK_STUB && from->kind != FRAME_TAIL) {
        replace(stack, from, jump, is_entry(jump));
        top(stack)->flags |= was_binder ? BLOCK_STUB : 0;
        return;
    }
    if (from->flags & BLOCK_STUB) {
        site = pop_from(stack, from).return_address;
        from = running(top(stack));
    }
    for (Frame *frame = from;; frame = running(frame - 1), count++) {
        if (frame->function == jump->function && is_entry(jump)) {
            replace(stack, frame, jump, true);
            top(stack)->flags |= FRAME_LOOPS;
            return;
        }
        if (frame->function == jump->function) {
            unwind_to(stack, frame);
            return;
        }
        if (frame->kind != FRAME_TAIL)
            break;
    }
    if (from->kind == FRAME_TAIL && (running(from - 1)->flags & FRAME_LOOPS ||
                                     !(from->flags & BLOCK_ENTRY) || count >= MOST_TAIL_CALLS))
        site = pop_from(stack, from).return_address;
    push(stack, frame_for(jump, FRAME_TAIL, site), is_entry(jump));
    top(stack)->flags |= was_binder ? BLOCK_STUB : 0;
}

static inline void follow_inlined(Stack *stack, const Record *inlined)
{
    Frame *base = running(top(stack));
    uint64_t level = inlined->level, count = top(stack)->level;

    stack->has_inlined = true;
    if (level < count && inlined->function && base[level + 1].copy == inlined->copy &&
        !is_entry(inlined))
        return;
    pop_to(stack, base + Py_MIN(level, count));
    if (inlined->function && level < MOST_SCOPES)
        push(stack, (Frame){inlined->function, .copy = inlined->copy, .kind = FRAME_INLINED},
             is_entry(inlined));
}

/* Each of these returns false, having done nothing, if it needs more than the top call. */
static ALWAYS_INLINE bool follow_plain_call(Stack *stack, uint64_t function, unsigned flags,
                                            uint64_t return_address)
{
    if (flags & BLOCK_SAVES)
        return false;
    push(stack,
         (Frame){function, .return_address = return_address, .flags = flags, .kind = FRAME_CALLED},
         true);
    return true;
}

static ALWAYS_INLINE bool follow_plain_return(Stack *stack, uint64_t function, uint64_t address)
{
    const Frame *call = call_of(top(stack));

    if (call->kind != FRAME_CALLED || call->return_address != address || call[-1].owner != function)
        return false;
    pop_to(stack, call - 1);
    return true;
}

static ALWAYS_INLINE bool follow_regular(Stack *stack, const Record *record)
{
    const Frame *call = call_of(top(stack));

    switch (record->kind) {
    case RECORD_CALL:
        return follow_plain_call(stack, record->function, record->flags, record->return_address);
    case RECORD_RETURN:
        return follow_plain_return(stack, record->function, record->address);
    case RECORD_INDIRECT_JUMP:
        if (!(record->flags & (BLOCK_ENTRY | BLOCK_VAGUE)) ||
            running(top(stack))->flags & BLOCK_SWITCHES)
            return false;
        /* fall through */
    case RECORD_JUMP:
        if (call->kind == FRAME_BOTTOM || record->flags & BLOCK_NOWHERE)
            return false;
        follow_jump(stack, record);
        return true;
    case RECORD_INLINED:
        follow_inlined(stack, record);
        return true;
    }
    return false;
}
