/* Addresses to blocks: what the flow has so far been told about the address space it is in. */
#pragma once

#include "graph.h"

#ifndef RECENT_ADDRESSES
#define RECENT_ADDRESSES 4096
#endif

/* A block, and the address at which its graph is mapped. */
typedef struct {
    Block *block;
    uint64_t base;
} Place;

typedef struct {
    PyObject *host;   /* answers locate(address, straddling) and is_filtered_out(address) */
    PyObject *graphs; /* every graph met, by its id, which keeps their blocks alive */
    Buffer windows;   /* those in force, by address */
    uint64_t era;     /* goes up when windows are dropped, in steps that leave room for a mode */
    struct {
        uint64_t address, stamp;
        Place place;
    } recent[RECENT_ADDRESSES];
} Space;

Place space_search(Space *space, uint64_t address, unsigned word_bits);
/* Drop what is known about the addresses from `first` to `last`. */
void space_forget(Space *space, uint64_t first, uint64_t last);
bool space_is_filtered_out(Space *space, uint64_t address);

static inline Place space_find(Space *space, uint64_t address, unsigned word_bits)
{
    __auto_type recent = &space->recent[(address ^ address >> 12) % RECENT_ADDRESSES];
    if (recent->address != address || recent->stamp != space->era + word_bits) {
        recent->place = space_search(space, address, word_bits);
        recent->address = address;
        recent->stamp = space->era + word_bits;
    }
    return recent->place;
}
