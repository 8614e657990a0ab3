/* Non-local exits and switches of stack, where the recording has the stack pointer.
 *
 * A call's slot is where its return address lies. Whatever comes back to the caller, be it a
 * return, a longjmp, an exception or a switch, leaves the stack pointer just above that slot.
 * Only the low 32 bits are known, so they are compared by their difference.
 */
#include "../pointers.h"
#include "irregular.h"

#define WORD 8
#define ARGUMENTS 256           /* bytes that a branch may add to or take from the top frame */
#define MANY_ARGUMENTS 2048     /* the same, for a jump to the start of a function */
#define LARGEST_FRAME (1 << 20) /* that is unwound into by its extent alone */
#define GO_STACK_ALIGNMENT 2048 /* a goroutine's stack is moved by a multiple of this */
#define SEARCHED_STACKS 4096

void note_slot(Stack *stack, const Record *slot)
{
    size_t depth = Py_MIN(stack->pointer.depth, (size_t)(top(stack) - stack->frames));

    while (depth && stack->frames[depth].kind != FRAME_CALLED)
        depth--;
    Frame *frame = &stack->frames[depth];
    bool fits = depth && (frame->return_address & SLOT_CHECK_MASK) == slot->return_address;
    if (fits)
        frame->slot = slot->pointer;
    stack->pointer.depth = fits ? depth - 1 : 0;
}

static int32_t height(uint32_t pointer, const Frame *call)
{
    return pointer - call->slot;
}

typedef bool Fit(const Frame *call, uint32_t pointer, const Record *transfer);

static bool fits_slot(const Frame *call, uint32_t pointer, const Record *Py_UNUSED(transfer))
{
    return height(pointer, call) == WORD;
}

static bool fits_exactly(const Frame *call, uint32_t pointer, const Record *transfer)
{
    return height(pointer, call) == WORD && call->return_address == transfer->address;
}

static bool fits_if_moved(const Frame *call, uint32_t pointer, const Record *transfer)
{
    return call->kind == FRAME_CALLED && call->return_address == transfer->address &&
           (!call->slot || (height(pointer, call) - WORD) % GO_STACK_ALIGNMENT == 0);
}

/* The frame of the function reached, from `frame` down, whose call fits. */
static Frame *find_caller(Frame *frame, Fit fits, uint32_t pointer, const Record *transfer)
{
    for (; frame->kind != FRAME_BOTTOM; frame--)
        if (frame[-1].owner == transfer->function && fits(frame, pointer, transfer))
            return running(frame - 1);
    return NULL;
}

/* The frame whose part of the stack holds `pointer`, as after alloca or below a signal handler. */
static Frame *find_extent(Frame *frame, uint32_t pointer, const Record *transfer, bool is_any)
{
    const Frame *inner = NULL; /* the nearest call above whose slot is known */

    for (; frame->kind != FRAME_BOTTOM; frame--) {
        const Frame *call = call_of(frame);
        int32_t above = inner ? height(pointer, inner) : 0;
        bool is_over_inner = above > 0 && above <= LARGEST_FRAME;
        bool is_under_call = height(pointer, call) <= 0 && height(pointer, call) >= -LARGEST_FRAME;
        bool is_same = frame->function == transfer->function && frame->kind != FRAME_INLINED;
        if (is_same && (call->slot ? is_under_call && (!inner || above > 0) : is_over_inner))
            return frame;
        if (is_any && call->slot && is_under_call && is_over_inner)
            return running(frame);
        if (frame->slot || frame->kind == FRAME_HANDLER) /* which may have a stack of its own */
            inner = frame->slot ? frame : NULL;
    }
    return NULL;
}

static bool switch_by_slot(Stack *stack, Fit fits, uint32_t pointer, const Record *transfer)
{
    size_t index = parking_find(stack->parking, pointer - WORD, transfer->function);
    Parked *parked = parked_at(stack->parking, index);
    Frame *frame = parked ? find_caller(parked_top(parked), fits, pointer, transfer) : NULL;

    if (frame)
        switch_to(stack, (Berth){index, frame});
    return frame;
}

static Frame *call_above(Frame *caller)
{
    while ((++caller)->kind == FRAME_INLINED)
        ;
    return caller;
}

/* The stack of `caller` has been copied elsewhere. */
static void move(Frame *caller, uint32_t pointer)
{
    Frame *call = call_above(caller);
    uint32_t distance = call->slot ? height(pointer, call) - WORD : 0;

    for (; call->kind != FRAME_BOTTOM; call--)
        call->slot += call->slot ? distance : 0;
}

/* For a parked stack that has moved, or whose frame has changed size. The newest come first. */
static bool switch_by_search(Stack *stack, uint32_t pointer, const Record *transfer, bool has_rival)
{
    size_t length = parking_length(stack->parking);
    Berth moved = {0};
    unsigned fitting = 0;

    for (size_t index = length; index-- && length - index <= SEARCHED_STACKS && fitting < 2;) {
        Parked *parked = parked_at(stack->parking, index);
        if (!parked)
            continue;
        Frame *last = parked_top(parked), *frame = find_extent(last, pointer, transfer, false);
        if (frame && frame->landing == transfer->address) {
            switch_to(stack, (Berth){index, frame});
            return true;
        }
        if ((frame = find_caller(last, fits_if_moved, pointer, transfer)) && !fitting++)
            moved = (Berth){index, frame};
    }
    if (fitting) {
        move(moved.frame, pointer);
        parked_at(stack->parking, moved.index)->thread = NULL; /* so a survey notes its choice */
        switch_to(stack, moved);
    }
    if (fitting > 1 || (fitting && has_rival))
        guess(stack, stack->frames + !is_empty(stack));
    return fitting;
}

/* Take up the stack that the survey saw another thread park, if it is resumed here. */
static bool switch_by_survey(Stack *stack)
{
    if (!stack->handovers || stack->is_surveying)
        return false;
    PyObject *offset = PyLong_FromUnsignedLongLong(stack->pointer.offset);
    PyObject *frames = offset ? PyDict_GetItem(stack->handovers, offset) : NULL;
    Py_XDECREF(offset);
    if (!frames || !PyBytes_Check(frames))
        return false;
    park(stack);
    stack_restore(stack, (Frame *)PyBytes_AS_STRING(frames),
                  PyBytes_GET_SIZE(frames) / sizeof(Frame));
    return true;
}

static bool ask_for_survey(Stack *stack)
{
    if (stack->handovers || PyErr_Occurred())
        return false;
    stack->handovers = PyObject_CallMethod(stack->host, "handovers", NULL);
    return switch_by_survey(stack);
}

static bool unwind(Stack *stack, Frame *frame)
{
    if (frame)
        unwind_to(stack, frame);
    return frame;
}

/* Whether it was a branch within the top call, or out of it. */
static bool follow_nearby(Stack *stack, uint32_t pointer, const Record *transfer)
{
    Frame *call = call_of(top(stack));
    int32_t above = call->slot ? height(pointer, call) : 0;
    bool is_return = transfer->kind == RECORD_RETURN;
    bool is_same = transfer->function == top(stack)->owner;
    bool is_tail_call = !is_return && is_entry(transfer);
    int32_t reach = is_tail_call ? MANY_ARGUMENTS : ARGUMENTS;

    if (running(top(stack))->flags & BLOCK_SWITCHES && call->slot && above != WORD)
        return false;
    if (is_return && is_retpoline(call, transfer) && above == WORD) {
        follow_retpoline(stack, transfer);
    } else if (call->return_address == transfer->address && above >= 0 && above <= ARGUMENTS) {
        return_from_call(stack, transfer);
    } else if (is_return && call->kind != FRAME_CALLED && above >= 0 && above <= ARGUMENTS) {
        pop_from(stack, call);
        arrive_in(stack, transfer);
    } else if (is_same && !is_return && above <= 0) {
        return true;
    } else if (!is_same && call->slot && above >= -reach && above <= (is_tail_call ? reach : 0)) {
        follow_jump(stack, transfer);
    } else {
        return false;
    }
    return true;
}

static void follow_to_unknown(Stack *stack, uint32_t pointer, const Record *transfer)
{
    Frame *call = call_of(top(stack)), *frame;

    if (call->return_address == transfer->address) {
        park_copy(stack); /* it may have been copied away, as a greenlet's is, to come back later */
        return_from_call(stack, transfer);
        guess(stack, top(stack));
    } else if (!(running(top(stack))->flags & BLOCK_SWITCHES) &&
               (frame = find_extent(top(stack), pointer, transfer, true))) {
        unwind_to(stack, frame);
        follow_jump(stack, transfer);
    } else if (!call->slot && transfer->kind == RECORD_RETURN) {
        follow_by_call_sites(stack, transfer);
    } else if (!call->slot && !find_function(top(stack), transfer->function)) {
        follow_jump(stack, transfer);
    } else if ((frame = find_function(top(stack), transfer->function)) && !call_of(frame)->slot) {
        unwind_to(stack, frame);
    } else {
        start_stack(stack, transfer, 0);
        guess(stack, top(stack));
    }
}

static bool is_jump_table(const Stack *stack, uint32_t pointer, const Record *transfer)
{
    const Frame *call = call_of(top(stack));

    return transfer->kind != RECORD_RETURN && transfer->function == top(stack)->owner &&
           call->slot && height(pointer, call) <= 0 && height(pointer, call) >= -LARGEST_FRAME &&
           transfer->address != call->return_address &&
           !(running(top(stack))->flags & BLOCK_SWITCHES);
}

bool follow_by_pointer(Stack *stack, const Record *transfer)
{
    uint32_t pointer = stack->pointer.value;
    Frame *last = top(stack);
    bool switches = running(last)->flags & BLOCK_SWITCHES;

    /* What this thread has parked may have run on another since, so the survey comes first. */
    if (is_jump_table(stack, pointer, transfer) || switch_by_survey(stack) ||
        unwind(stack, find_caller(last, fits_exactly, pointer, transfer)) ||
        (stack->parking->count && ask_for_survey(stack)) ||
        switch_by_slot(stack, fits_exactly, pointer, transfer) ||
        unwind(stack, find_caller(last, fits_slot, pointer, transfer)) ||
        switch_by_slot(stack, fits_slot, pointer, transfer) ||
        follow_nearby(stack, pointer, transfer))
        return true;
    if (is_entry(transfer)) {
        if (call_of(last)->slot || switches || transfer->kind == RECORD_RETURN)
            start_stack(stack, transfer, pointer);
        else
            follow_jump(stack, transfer);
        return true;
    }
    bool is_jump = transfer->kind != RECORD_RETURN;
    Frame *moved = is_jump ? find_caller(last, fits_if_moved, pointer, transfer) : NULL;
    if (!switches && !moved && unwind(stack, find_extent(last, pointer, transfer, false)))
        return true;

    /* This thread has never seen the stack there. Unless it has just grown, another may have. */
    if (!moved || !(call_above(moved)->flags & BLOCK_SWITCHES)) {
        if (stack->patience == WAIT_FOR_ITS_ADDRESS)
            return false;
        if (ask_for_survey(stack) || switch_by_search(stack, pointer, transfer, moved))
            return true;
    }
    if (moved) {
        move(moved, pointer);
        unwind_to(stack, moved);
    } else if (stack->patience == WAIT_FOR_ITS_LIKE) {
        return false;
    } else {
        follow_to_unknown(stack, pointer, transfer);
    }
    return true;
}
