#include "parking.h"

/* Beyond these the oldest are forgotten. Without stack pointers, each search reads them all. */
#define MOST_FRAMES (2 << 20)
#define MOST_STACKS_WITHOUT_POINTERS 1024

static void add_to_index(Parking *parking, size_t index)
{
    const Parked *parked = parked_at(parking, index);

    for (size_t depth = 1; parked && depth < parked->count; depth++)
        if (parked->frames[depth].slot)
            *table_at(&parking->by_slot, parked->frames[depth].slot,
                      parked->frames[depth - 1].owner) = index + 1;
}

static void compact(Parking *parking)
{
    Parked **stacks = ITEMS(&parking->stacks, Parked *);
    size_t count = 0;

    for (size_t index = 0; index < parking_length(parking); index++)
        if (stacks[index])
            stacks[count++] = stacks[index];
    parking->stacks.size = count * sizeof *stacks;
    parking->oldest = 0;
    table_clear(&parking->by_slot);
    for (size_t index = 0; index < count; index++)
        add_to_index(parking, index);
}

static Parked *take(Parking *parking, size_t index)
{
    Parked *parked = parked_at(parking, index);

    if (parked) {
        ITEMS(&parking->stacks, Parked *)[index] = NULL;
        parking->count--;
        parking->frames -= parked->count;
    }
    return parked;
}

static void add(Parking *parking, const Stack *thread, const Frame *frames, size_t count)
{
    size_t index = parking_length(parking);
    Parked *parked = malloc(sizeof(Parked) + count * sizeof(Frame));

    APPEND(&parking->stacks, Parked *, parked);
    if (!parked || index == parking_length(parking)) {
        free(parked);
        PyErr_NoMemory();
        return;
    }
    *parked = (Parked){thread, count};
    memcpy(parked->frames, frames, count * sizeof(Frame));
    parking->count++;
    parking->frames += count;
    add_to_index(parking, index);
}

static void keep(Stack *stack, size_t count)
{
    Parking *parking = stack->parking;

    while (parking->frames > MOST_FRAMES ||
           (!stack->has_pointers && parking->count >= MOST_STACKS_WITHOUT_POINTERS))
        free(take(parking, parking->oldest++));
    if (parking_length(parking) > 2 * parking->count + 32)
        compact(parking);
    if (count > 1)
        add(parking, stack, stack->frames, count);
}

void park_copy(Stack *stack)
{
    keep(stack, top(stack) + 1 - stack->frames);
}

void park(Stack *stack)
{
    size_t count = top(stack) + 1 - stack->frames;

    stack->ending = SPAN_SUSPENDED;
    pop_to(stack, stack->frames);
    stack->ending = 0;
    stack->has_switched = true;
    if (!stack->pointer.has_parked)
        keep(stack, count);
}

static void note_handover(Stack *stack, Frame *frames, size_t count)
{
    for (size_t depth = 0; depth < count; depth++)
        frames[depth].total = frames[depth].node = frames[depth].row = 0;
    PyObject *offset = PyLong_FromUnsignedLongLong(stack->pointer.offset);
    PyObject *bytes = PyBytes_FromStringAndSize((char *)frames, count * sizeof(Frame));
    if (offset && bytes)
        PyDict_SetItem(stack->handovers, offset, bytes);
    Py_XDECREF(offset);
    Py_XDECREF(bytes);
}

void switch_to(Stack *stack, Berth berth)
{
    Parked *parked = take(stack->parking, berth.index);

    while (berth.frame < parked_top(parked) && berth.frame[1].kind == FRAME_INLINED)
        berth.frame++;
    size_t count = berth.frame + 1 - parked->frames;
    park(stack);
    stack_restore(stack, parked->frames, count);
    if (stack->is_surveying && parked->thread != stack)
        note_handover(stack, parked->frames, count);
    free(parked);
}

size_t parking_find(Parking *parking, uint32_t slot, uint64_t caller)
{
    Table *table = &parking->by_slot;
    return table->capacity && slot ? table_probe(table, slot, caller)->value - 1 : SIZE_MAX;
}

void parking_clear(Parking *parking)
{
    for (size_t index = 0; index < parking_length(parking); index++)
        free(take(parking, index));
    buffer_free(&parking->stacks);
    table_free(&parking->by_slot);
    parking->oldest = 0;
}

void parking_copy(Parking *parking, const Parking *other)
{
    for (size_t index = 0; index < parking_length(other); index++)
        if (parked_at(other, index))
            add(parking, NULL, parked_at(other, index)->frames, parked_at(other, index)->count);
}

static void dealloc(Parking *parking)
{
    parking_clear(parking);
    Py_TYPE(parking)->tp_free(parking);
}

PyTypeObject ParkingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Parking",
    .tp_basicsize = sizeof(Parking),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)dealloc,
};
