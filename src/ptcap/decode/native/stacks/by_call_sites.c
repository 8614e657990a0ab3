/* Non-local exits and switches of stack, where the trace has no stack pointer.
 *
 * A branch to just after a call belongs to a frame that made that call, on this stack or on a
 * parked one. Fibers that yield from the same place look alike until their returns differ, so the
 * switch is seen there, a few instructions late.
 */
#include "irregular.h"

#define SEARCHED_FRAMES 32 /* at the top of each parked stack */

/* The frame, among `most` from `frame` down, that waits for a return or a longjmp to `address`. */
static Frame *find_site(Frame *frame, uint64_t address, size_t most)
{
    for (; most-- && frame->kind != FRAME_BOTTOM; frame--) {
        if (frame->landing == address)
            return frame;
        if (frame->kind == FRAME_CALLED && frame->return_address == address &&
            frame[-1].kind != FRAME_BOTTOM)
            return running(frame - 1);
    }
    return NULL;
}

/* Take up the stack that has waited longest, of those that fit in their top call or below it. */
static bool switch_by_site(Stack *stack, const Record *transfer, bool in_top_call)
{
    Parking *parking = stack->parking;

    for (size_t index = parking->oldest; index < parking_length(parking); index++) {
        Parked *parked = parked_at(parking, index);
        if (!parked)
            continue;
        Frame *last = parked_top(parked);
        Frame *frame =
            find_site(last, transfer->address, in_top_call ? last->above + 1u : SEARCHED_FRAMES);
        if (frame && frame->function == transfer->function) {
            switch_to(stack, (Berth){index, frame});
            guess(stack, stack->frames + !is_empty(stack));
            return true;
        }
    }
    return false;
}

static bool unwind_by_site(Stack *stack, const Record *transfer)
{
    Frame *frame = find_site(top(stack), transfer->address, SIZE_MAX);

    if (!frame || frame->function != transfer->function)
        return false;
    unwind_to(stack, frame);
    Frame *rival = find_site(frame - 1, transfer->address, SEARCHED_FRAMES);
    if (rival || stack->parking->count)
        guess(stack, rival ? rival : frame);
    return true;
}

/* Whether an exception that passes through the call above `frame` lands at `address`. */
static bool lands_in(Stack *stack, const Frame *frame, uint64_t address)
{
    while (frame < top(stack) && frame[1].kind == FRAME_INLINED)
        frame++;
    if (frame == top(stack) || frame[1].kind == FRAME_TAIL || PyErr_Occurred())
        return false;
    PyObject *answer =
        PyObject_CallMethod(stack->host, "lands_at", "KK", frame[1].return_address, address);
    Py_XDECREF(answer);
    return answer == Py_True;
}

/* To the middle of a function, as an exception goes. Under recursion, its tables choose. */
static bool unwind_by_function(Stack *stack, const Record *transfer)
{
    Frame *nearest = find_function(top(stack), transfer->function), *frame = nearest;

    if (!nearest)
        return false;
    Frame *rival = find_function(nearest - 1, transfer->function);
    while (rival && frame && !lands_in(stack, frame, transfer->address))
        frame = find_function(frame - 1, transfer->function);
    unwind_to(stack, frame ? frame : nearest);
    if (!frame)
        guess(stack, rival);
    return true;
}

static void start_by_guess(Stack *stack, const Record *transfer)
{
    start_stack(stack, transfer, 0);
    guess(stack, top(stack));
}

static void follow_return(Stack *stack, const Record *transfer)
{
    Frame *call = call_of(top(stack));

    if (is_retpoline(call, transfer)) {
        follow_retpoline(stack, transfer);
    } else if (switch_by_site(stack, transfer, true) || unwind_by_site(stack, transfer) ||
               switch_by_site(stack, transfer, false)) {
        return;
    } else if (call->kind == FRAME_CALLED && (is_entry(transfer) || stack->has_switched)) {
        start_by_guess(stack, transfer);
    } else {
        pop_from(stack, call);
        if (!unwind_by_function(stack, transfer))
            arrive_in(stack, transfer);
    }
}

static void follow_indirect_jump(Stack *stack, const Record *transfer)
{
    Frame *call = call_of(top(stack));
    bool switches = running(top(stack))->flags & BLOCK_SWITCHES;

    if (is_entry(transfer) && switches) {
        start_by_guess(stack, transfer);
    } else if (is_entry(transfer) || (stack->has_pointers && !switches)) {
        follow_jump(stack, transfer);
    } else if (call->kind == FRAME_CALLED && call->return_address == transfer->address) {
        return_from_call(stack, transfer);
    } else if (switch_by_site(stack, transfer, true) || unwind_by_site(stack, transfer) ||
               switch_by_site(stack, transfer, false)) {
        return;
    } else if (find_function(top(stack), transfer->function) >= call) {
        follow_jump(stack, transfer);
    } else if (!unwind_by_function(stack, transfer)) {
        (switches ? start_by_guess : follow_jump)(stack, transfer);
    }
}

void follow_by_call_sites(Stack *stack, const Record *transfer)
{
    (transfer->kind == RECORD_RETURN ? follow_return : follow_indirect_jump)(stack, transfer);
}
