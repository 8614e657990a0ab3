/* The stacks that are not running: suspended fibers, coroutines and goroutines. */
#pragma once

#include "stack.h"

typedef struct {
    const Stack *thread; /* that it last ran on */
    size_t count;
    Frame frames[]; /* from the bottom, which is one of them */
} Parked;

struct Parking {
    PyObject_HEAD
    Buffer stacks; /* pointers, oldest first, and NULL for those that have gone */
    Table by_slot; /* a call's slot and its caller give 1 more than an index, perhaps stale */
    size_t count, frames, oldest;
};

/* A frame of a parked stack, or none. */
typedef struct {
    size_t index;
    Frame *frame;
} Berth;

extern PyTypeObject ParkingType;

void parking_clear(Parking *parking);
void parking_copy(Parking *parking, const Parking *other);
/* Leave the stack empty, and keep its frames. */
void park(Stack *stack);
/* Keep a copy of its frames. */
void park_copy(Stack *stack);
/* Park the stack, and take up the one in `berth`, as far as that frame and its inlined calls. */
void switch_to(Stack *stack, Berth berth);
/* The parked stack, if any, in which `caller` last made a call with this slot. */
size_t parking_find(Parking *parking, uint32_t slot, uint64_t caller);

static inline size_t parking_length(const Parking *parking)
{
    return LENGTH(&parking->stacks, Parked *);
}

static inline Parked *parked_at(const Parking *parking, size_t index)
{
    return index < parking_length(parking) ? ITEMS(&parking->stacks, Parked *)[index] : NULL;
}

static inline Frame *parked_top(Parked *parked)
{
    return parked->frames + parked->count - 1;
}
