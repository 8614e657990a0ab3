#include "output.h"

#define FULL_BYTES (1 << 20)

void output_init(Output *output, Mode mode)
{
    *output = (Output){.mode = mode};
    tree_add(&output->tree, 0, 0);
}

void output_free(Output *output)
{
    buffer_free(&output->log);
    buffer_free(&output->addresses);
    buffer_free(&output->frames);
    tree_free(&output->tree);
    table_free(&output->ranges);
    table_free(&output->edges);
    table_free(&output->runs);
}

bool output_is_full(const Output *output)
{
    return output->log.size + output->addresses.size > FULL_BYTES;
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
    if (output->mode == MODE_ADDRESSES) {
        for (unsigned index = 0; index < count; address += block->lengths[index++])
            APPEND(&output->addresses, uint64_t, address);
    } else if (output->mode == MODE_BLOCKS) {
        output_log(output, (Record){RECORD_BLOCK, count | block->word_bits << 16, address,
                                    (uintptr_t)block->graph, block->offset, .time = time});
    } else if (output->mode == MODE_COVERAGE) {
        count_range(output, block, count, 1);
    }
}

PyObject *output_take(Output *output, uint64_t time)
{
    stack_flush(output, time);
    if (PyErr_Occurred())
        return NULL;
    Buffer *bulk = output->mode == MODE_PROFILE ? &output->tree.nodes : &output->addresses;
    PyObject *taken =
        Py_BuildValue("NNK", buffer_take(&output->log), buffer_take(bulk), output->instructions);
    table_free(&output->tree.children);
    output->tree.nodes.size = 0;
    output->root = output->node = tree_add(&output->tree, 0, 0);
    output->instructions = output->charged_instructions = 0;
    return taken;
}
