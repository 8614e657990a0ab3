#include "summary.h"

bool summary_write(Stack *stack, Buffer *bulk, bool goes_on)
{
    Tally *tally = &stack->tally;
    Summary summary = {LENGTH(&tally->totals, Total), LENGTH(&tally->nodes, Node),
                       top(stack) - stack->frames};
    Frame last = *top(stack), inlined[MOST_SCOPES];
    size_t kept = goes_on ? last.level : 0;

    if (summary.totals == 1 && !stack->has_inlined && !(goes_on && tally->spent.time)) {
        tally_clear(tally);
        return false;
    }
    memcpy(inlined, top(stack) + 1 - kept, kept * sizeof(Frame));
    pop_to(stack, stack->frames);
    buffer_append(bulk, &summary, sizeof summary);
    buffer_append(bulk, tally->totals.data, tally->totals.size);
    buffer_append(bulk, tally->nodes.data, tally->nodes.size);
    buffer_append(bulk, stack->frames + 1, summary.frames * sizeof(Frame));
    tally_clear(tally);
    top(stack)->owner = last.owner;
    stack_restore(stack, inlined, kept);
    stack->has_inlined = kept;
    return true;
}

void summary_apply(Stack *stack, const char *data, size_t size, uint64_t before)
{
    Summary summary = size >= sizeof summary ? *(const Summary *)data : (Summary){0};

    if (!summary.totals || (summary.totals | summary.nodes | summary.frames) >> 32 ||
        size - sizeof summary < summary.totals * sizeof(Total) + summary.nodes * sizeof(Node) +
                                    summary.frames * sizeof(Frame)) {
        PyErr_SetString(PyExc_ValueError, "not a summary");
        return;
    }
    const Total *totals = (const Total *)(data + sizeof summary);
    const Node *nodes = (const Node *)(totals + summary.totals);

    pop_to(stack, running(top(stack))); /* the piece knows which inlined calls these are */
    tally_add_totals(&stack->tally, top(stack)->total, totals, summary.totals);
    if (summary.nodes && stack->tally.nodes.size)
        tally_add_nodes(&stack->tally, top(stack)->node, nodes, summary.nodes, 0);
    stack_restore(stack, (const Frame *)(nodes + summary.nodes), summary.frames);
    for (Frame *frame = top(stack); summary.frames-- && frame > stack->frames; frame--)
        frame->began += before;
}
