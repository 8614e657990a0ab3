/* The transfers that need the whole stack: signals, traps, non-local exits and switches. */
#pragma once

#include "parking.h"
#include "regular.h"

/* irregular.c. Returns false, having changed no frame, where a patient stack has to wait. */
bool stack_follow(Stack *stack, const Record *record);
/* The function was reached by no call: it is on the stack, or has been all along. */
void arrive_in(Stack *stack, const Record *transfer);
/* The top call has returned. */
void return_from_call(Stack *stack, const Record *transfer);
/* Park the stack, and start another with the function that was reached. */
void start_stack(Stack *stack, const Record *transfer, uint32_t slot);
void guess(Stack *stack, Frame *frame);
Frame *find_function(const Frame *frame, uint64_t function);

/* Where a return or an indirect jump led. */
void follow_by_call_sites(Stack *stack, const Record *transfer);
bool follow_by_pointer(Stack *stack, const Record *transfer);
void note_slot(Stack *stack, const Record *slot);

/* A thunk calls a label within itself, and returns from that to its target. */
static inline bool is_retpoline(const Frame *call, const Record *transfer)
{
    return call->kind == FRAME_CALLED && !(call->flags & BLOCK_ENTRY) &&
           call[-1].owner == call->function && is_entry(transfer);
}

static inline void follow_retpoline(Stack *stack, const Record *transfer)
{
    pop_from(stack, call_of(top(stack)));
    running(top(stack))->flags |= BLOCK_STUB;
    follow_jump(stack, transfer);
}
