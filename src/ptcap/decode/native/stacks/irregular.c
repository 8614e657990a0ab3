#include "irregular.h"

/* The nearest frame of `function`, from `frame` down. */
Frame *find_function(const Frame *frame, uint64_t function)
{
    for (; frame->kind != FRAME_BOTTOM; frame--)
        if (frame->function == function && frame->kind != FRAME_INLINED)
            return (Frame *)frame;
    return NULL;
}

void guess(Stack *stack, Frame *frame)
{
    stack->guesses++;
    if (frame->kind != FRAME_BOTTOM)
        frame->flags |= FRAME_GUESSED;
}

/* The outermost frame has just been popped. */
static void note_caller(Stack *stack, const Record *transfer)
{
    if (!stack->callers || transfer->kind != RECORD_RETURN || PyErr_Occurred())
        return;
    PyObject *caller = Py_BuildValue("KKKK", stack->frames[1].began, transfer->address,
                                     transfer->function, stack->instructions + 1);
    if (caller)
        PyList_Append(stack->callers, caller);
    Py_XDECREF(caller);
}

void arrive_in(Stack *stack, const Record *transfer)
{
    Frame *frame = find_function(top(stack), transfer->function);

    if (frame) {
        unwind_to(stack, frame);
        return;
    }
    if (is_empty(stack) && !stack->has_switched) {
        note_caller(stack, transfer);
        tally_add_caller(&stack->tally, transfer->function);
        top(stack)->node = stack->tally.root;
        if (stack->spans)
            spans_add_caller(stack->spans, transfer->function);
    }
    /* What a guessed stack returns to is a guess too. */
    unsigned guessed =
        is_empty(stack) && stack->has_switched ? stack->frames[1].flags & FRAME_GUESSED : 0;
    push(stack, frame_for(transfer, FRAME_ASSUMED, 0), false);
    top(stack)->flags |= guessed;
}

void return_from_call(Stack *stack, const Record *transfer)
{
    pop_from(stack, call_of(top(stack)));
    if (is_empty(stack))
        arrive_in(stack, transfer);
    else if (top(stack)->owner != transfer->function) /* the call was its last instruction */
        replace(stack, running(top(stack)), transfer, is_entry(transfer));
}

void start_stack(Stack *stack, const Record *transfer, uint32_t slot)
{
    park(stack);
    push(stack, frame_for(transfer, FRAME_ASSUMED, 0), is_entry(transfer));
    top(stack)->slot = slot;
}

static void resume(Stack *stack, const Record *transfer)
{
    bool was_lost = stack->state == THREAD_LOST;

    stack->state = THREAD_RUNNING;
    if (call_of(top(stack))->kind == FRAME_RESTORER && transfer->address != stack->expected)
        stack->expected = pop_from(stack, call_of(top(stack))).return_address;
    bool is_expected = transfer->address == stack->expected;
    if (is_empty(stack)) {
        bool called = is_entry(transfer) && !is_expected;
        push(stack, frame_for(transfer, FRAME_ASSUMED, 0), called);
        if (stack->first_was_call < 0)
            stack->first_was_call = called;
    } else if (is_expected && !was_lost) {
        if (transfer->function != top(stack)->owner) /* the code there has changed */
            replace(stack, running(top(stack)), transfer, false);
    } else if (!is_entry(transfer)) {
        arrive_in(stack, transfer);
    } else if (was_lost) {
        push(stack, frame_for(transfer, FRAME_ASSUMED, 0), true);
    } else {
        push(stack, frame_for(transfer, FRAME_HANDLER, stack->expected), true);
    }
}

static void return_from_trap(Stack *stack, const Record *transfer)
{
    for (const Frame *frame = top(stack); frame->kind != FRAME_BOTTOM; frame--) {
        if (frame->kind == FRAME_TRAPPED) {
            stack->expected = pop_from(stack, frame).return_address;
            resume(stack, transfer);
            return;
        }
    }
    if (!find_function(top(stack), transfer->function)) /* the trace began inside the handler */
        pop_to(stack, stack->frames);
    arrive_in(stack, transfer);
}

static bool follow_branch(Stack *stack, const Record *transfer)
{
    const Frame *call = call_of(top(stack));
    bool is_return = transfer->kind == RECORD_RETURN;
    bool goes_back = is_return && call->return_address == transfer->address;

    if (goes_back && (!stack->pointer.is_known || call->kind != FRAME_CALLED) && !is_empty(stack)) {
        return_from_call(stack, transfer);
    } else if (transfer->flags & BLOCK_NOWHERE) { /* a crash: keep the frame that caused it */
        push(stack, frame_for(transfer, FRAME_ASSUMED, transfer->return_address), false);
    } else if (is_return && call->kind == FRAME_HANDLER) {
        replace(stack, call, transfer, is_entry(transfer));
        top(stack)->kind = FRAME_RESTORER;
    } else if (is_empty(stack)) {
        push(stack, frame_for(transfer, FRAME_ASSUMED, 0), is_entry(transfer));
    } else if (stack->pointer.is_known) {
        return follow_by_pointer(stack, transfer);
    } else {
        follow_by_call_sites(stack, transfer);
    }
    return true;
}

bool stack_follow(Stack *stack, const Record *record)
{
    if (!stack->pointer.is_known && follow_regular(stack, record))
        return true;
    switch (record->kind) {
    case RECORD_POINTER:
        stack->pointer.is_known = true;
        stack->pointer.value = record->pointer;
        stack->pointer.offset = record->offset;
        stack->pointer.depth = top(stack) - stack->frames;
        return true;
    case RECORD_SLOT:
        note_slot(stack, record);
        return true;
    case RECORD_CALL:
        if (record->flags & BLOCK_SAVES)
            running(top(stack))->landing = record->return_address;
        push(stack, frame_for(record, FRAME_CALLED, record->return_address), true);
        break;
    case RECORD_JUMP:
    case RECORD_INDIRECT_JUMP:
    case RECORD_RETURN:
        if (!follow_branch(stack, record))
            return false;
        break;
    case RECORD_TRAP:
        push(stack, frame_for(record, FRAME_TRAPPED, record->return_address), is_entry(record));
        break;
    case RECORD_UNTRAP:
        return_from_trap(stack, record);
        break;
    case RECORD_RESUME:
        resume(stack, record);
        break;
    case RECORD_SUSPEND:
        stack->expected = record->address;
        stack->state = record->word_bits ? THREAD_INTERRUPTED : THREAD_SUSPENDED;
        stack->word_bits = record->word_bits ? record->word_bits : stack->word_bits;
        break;
    case RECORD_EXIT:
        stack->expected = pop_from(stack, call_of(top(stack))).return_address;
        break;
    case RECORD_GAP:
        if (stack->state == THREAD_RUNNING)
            stack->expected = 0; /* or an old one would count, which a summary may have left out */
        stack->state = THREAD_LOST;
        break;
    }
    stack->pointer.is_known = stack->pointer.has_parked = false;
    return true;
}
