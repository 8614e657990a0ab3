#include "parking.h"

#define FIRST_CAPACITY 16

void stack_init(Stack *stack, bool has_tree)
{
    *stack = (Stack){.deepest = SIZE_MAX, .first_was_call = -1, .word_bits = 64};
    tally_init(&stack->tally, has_tree);
    stack->top = stack->frames = calloc(FIRST_CAPACITY, sizeof(Frame));
    if (stack->frames)
        stack->limit = stack->frames + FIRST_CAPACITY - 1;
    else
        PyErr_NoMemory();
}

void stack_free(Stack *stack)
{
    free(stack->frames);
    tally_free(&stack->tally);
    Py_XDECREF(stack->host);
    Py_XDECREF(stack->parking);
    Py_XDECREF(stack->handovers);
    Py_XDECREF(stack->callers);
}

/* Make room for a frame. A stack that is too deep is dropped, to be built up again. */
bool stack_grow(Stack *stack)
{
    size_t depth = stack->top - stack->frames, most = Py_MIN(2 * depth + 1, stack->deepest);

    if (depth >= stack->deepest) {
        pop_to(stack, stack->frames);
        return true;
    }
    Frame *frames = realloc(stack->frames, (most + 1) * sizeof(Frame));
    if (!frames) {
        PyErr_NoMemory();
        return false;
    }
    stack->frames = frames;
    stack->top = frames + depth;
    stack->limit = frames + most;
    return true;
}

void stack_clear(Stack *stack)
{
    if (stack->is_surveying) /* its last goroutine may have gone on elsewhere */
        park_copy(stack);
    stack->ending = SPAN_UNFINISHED;
    pop_to(stack, stack->frames);
    stack->ending = 0;
    if (stack->spans)
        spans_clear(stack->spans);
    if (stack->sum)
        tally_absorb(stack->sum, &stack->tally);
    tally_clear(&stack->tally);
    if (!stack->is_surveying)
        parking_clear(stack->parking);
    top(stack)->node = stack->expected = 0;
    stack->has_switched = stack->pointer.is_known = false;
    stack->first_was_call = -1;
    stack->state = THREAD_LOST;
}

void stack_restore(Stack *stack, const Frame *frames, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        Frame frame;
        memcpy(&frame, frames + index, sizeof frame);
        if (frame.kind != FRAME_BOTTOM)
            push(stack, frame, false);
    }
}
