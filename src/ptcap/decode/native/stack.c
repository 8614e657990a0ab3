/* The common cases of following a call stack, without knowing what lies below.
 *
 * A piece of trace is decoded with no knowledge of the frames that were open when it began.
 * Calls, matching returns and tail calls need none, and are counted here into a subtree. Any
 * other transfer is logged, after that subtree and its open frames, for stack.py to apply to
 * the whole stack. So the result does not depend on where the trace was cut.
 */
#include "output.h"

/* The return address of a frame that took the place of one below. */
#define INHERITED UINT64_MAX

typedef struct {
    uint64_t node, return_address, caller;
} Frame;

static inline void charge(Output *output, uint64_t time)
{
    Node *node = tree_node(&output->tree, output->node);
    node->instructions += output->instructions - output->charged_instructions;
    output->charged_instructions = output->instructions;
    if (time > output->charged_time) {
        node->time += output->charged_time ? time - output->charged_time : 0;
        output->charged_time = time;
    }
}

static inline void push(Output *output, uint64_t function, bool called, Frame frame)
{
    frame.node = output->node = tree_child(&output->tree, output->node, function);
    tree_node(&output->tree, output->node)->calls += called;
    *(Frame *)buffer_add(&output->frames, sizeof frame) = frame;
}

static inline Frame *top(Output *output)
{
    return output->frames.size ? (Frame *)(output->frames.data + output->frames.size) - 1 : NULL;
}

static inline Frame pop(Output *output)
{
    Frame frame = *top(output);
    output->node = tree_node(&output->tree, output->node)->parent;
    output->frames.size -= sizeof(Frame);
    return frame;
}

static void log_subtree(Output *output, uint64_t time)
{
    charge(output, time);
    uint64_t stop = LENGTH(&output->tree.nodes, Node);
    const Node *root = tree_node(&output->tree, output->root);
    if (stop == output->root + 1 && !root->instructions && !root->time)
        return;
    output_log(output, (Record){RECORD_GRAFT, .subject = output->root, .other = stop,
                                .time = output->charged_time});
    for (size_t index = 0; index < LENGTH(&output->frames, Frame); index++) {
        const Frame *frame = ITEMS(&output->frames, Frame) + index;
        output_log(output, (Record){RECORD_FRAME, .other = frame->return_address,
                                    .subject = tree_node(&output->tree, frame->node)->function});
    }
    output->frames.size = 0;
    output->root = output->node = tree_add(&output->tree, 0, 0);
}

void stack_flush(Output *output, uint64_t time)
{
    if (output->mode == MODE_PROFILE)
        log_subtree(output, time);
    if (output->suspension.kind) {
        output_log(output, output->suspension);
        output->suspension.kind = RECORD_NONE;
    }
}

static inline bool apply(Output *output, const Record *transfer, uint64_t from)
{
    charge(output, transfer->time);
    switch (transfer->kind) {
    case RECORD_CALL:
        push(output, transfer->subject, true, (Frame){0, transfer->other, from});
        return true;
    case RECORD_RETURN:
        if (!top(output) || top(output)->return_address != transfer->address ||
            top(output)->caller != transfer->subject)
            return false;
        pop(output);
        return true;
    case RECORD_JUMP:
        if (transfer->detail & BLOCK_NOWHERE)
            return false;
        if (!top(output)) {
            stack_flush(output, transfer->time);
            output_log(output, (Record){RECORD_UNSEAT, .time = transfer->time});
        }
        push(output, transfer->subject, transfer->detail & BLOCK_ENTRY,
             top(output) ? pop(output) : (Frame){.return_address = INHERITED});
        return true;
    }
    return false;
}

void stack_transfer(Output *output, const Record *transfer)
{
    if (transfer->kind == RECORD_SUSPEND) {
        output->suspension = *transfer;
        return;
    }
    if (transfer->kind == RECORD_RESUME && output->suspension.kind && output->mode != MODE_CALLS &&
        transfer->address == output->suspension.address && transfer->subject == output->function) {
        output->suspension.kind = RECORD_NONE;
        return;
    }
    uint64_t from = output->function;
    output->function = transfer->subject;
    if (transfer->kind == RECORD_RESUME && !output->suspension.kind)
        output->charged_time = 0; /* the time before it was a gap, or another thread's */
    if (output->mode == MODE_PROFILE && apply(output, transfer, from))
        return;
    stack_flush(output, transfer->time);
    output_log(output, *transfer);
    output->charged_time = transfer->kind == RECORD_GAP ? 0 : transfer->time;
}
