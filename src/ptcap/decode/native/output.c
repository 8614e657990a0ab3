#include "output.h"

void output_init(Output *output, Mode mode)
{
    *output = (Output){.mode = mode};
    stack_init(&output->stack, mode == MODE_TREE);
}

void output_free(Output *output)
{
    buffer_free(&output->log);
    buffer_free(&output->bulk);
    stack_free(&output->stack);
    counts_free(&output->counts);
}

void output_log(Output *output, Record record)
{
    record.instructions = output->instructions;
    *(Record *)buffer_add(&output->log, sizeof record) = record;
}

/* The first `count` instructions of a block ran. The caller adds them to the total. */
void output_instructions(Output *output, Block *block, uint64_t address, unsigned count,
                         uint64_t time)
{
    if (output->mode == MODE_STEPS) {
        APPEND(&output->bulk, BlockStep, step_of(block, count));
    } else if (output->mode == MODE_ADDRESSES) {
        for (unsigned index = 0; index < count; address += block->lengths[index++])
            APPEND(&output->bulk, uint64_t, address);
    } else if (output->mode == MODE_BLOCKS) {
        output_log(output, (Record){RECORD_BLOCK, .shape = count | block->word_bits << 16,
                                    .address = address, .graph = (uintptr_t)block->graph,
                                    .graph_offset = block->offset, .time = time});
    } else if (output->mode == MODE_COVERAGE) {
        count_range(&output->counts, block, count);
    }
}

/* Log all that is held back. */
static void flush(Output *output, uint64_t time, bool goes_on)
{
    Stack *stack = &output->stack;
    size_t at = output->bulk.size;

    if (output->mode > MODE_CALLS) {
        stack_advance(stack, output->instructions, output->suspension.kind ? 0 : time);
        if (summary_write(stack, &output->bulk, goes_on && !output->suspension.kind))
            output_log(output, (Record){RECORD_SUMMARY, .bulk_offset = at, .time = stack->tsc});
    }
    if (output->suspension.kind) {
        output_log(output, output->suspension);
        output->suspension.kind = RECORD_NONE;
    }
}

void output_irregular(Output *output, const Record *record)
{
    Stack *stack = &output->stack;

    if (record->kind == RECORD_SUSPEND) {
        output->suspension = *record;
        return;
    }
    if (record->kind == RECORD_RESUME && output->mode > MODE_CALLS && output->suspension.kind &&
        record->address == output->suspension.address && record->function == top(stack)->owner) {
        output->suspension.kind = RECORD_NONE;
        return;
    }
    flush(output, record->kind == RECORD_RESUME ? 0 : record->time, false);
    output_log(output, *record);
    if (output->mode == MODE_STEPS && record->kind == RECORD_GAP)
        APPEND(&output->bulk, BlockStep, STEP_GAP);
    stack->tsc = record->time;
    stack->state = record->kind == RECORD_GAP ? THREAD_LOST : THREAD_RUNNING;
    if (record->kind <= RECORD_RESUME)
        top(stack)->owner = record->function;
}

PyObject *output_take(Output *output, uint64_t time)
{
    flush(output, time, true);
    if (PyErr_Occurred())
        return NULL;
    PyObject *taken = Py_BuildValue("NNK", buffer_take(&output->log), buffer_take(&output->bulk),
                                    output->instructions);
    output->instructions = output->stack.instructions = 0;
    return taken;
}
