/* Which counter of a bitmap an edge has. Sessions and fork servers all count by this.
 *
 * An edge leads from a near branch instruction, taken or not, to the instruction that ran next.
 * Each end is named by its place, so no address enters the hash. This header needs no other.
 */
#pragma once

#include <stdint.h>

#define EDGE_MIXER 0x9E3779B97F4A7C15

/* `offset` is in a file, whose `salt` comes from reader/session/identity.py. */
static inline uint64_t edge_place(uint32_t salt, uint64_t offset)
{
    return (uint64_t)salt << 32 ^ offset;
}

/* The half of the hash that can be kept with a branch, whose targets may be many. */
static inline uint64_t edge_source(uint64_t place)
{
    uint64_t mixed = place * EDGE_MIXER;
    return mixed ^ mixed >> 29;
}

/* `source` is from edge_source(), `target` is a place, and the bitmap has `size` counters. */
static inline uint64_t edge_index(uint64_t source, uint64_t target, uint64_t size)
{
    return (unsigned __int128)((source ^ target) * EDGE_MIXER) * size >> 64;
}

/* A counter stops at 255, so the order in which edges are added does not matter. */
static inline void edge_add(uint8_t *counter, uint64_t times)
{
    *counter = times < 255u - *counter ? *counter + times : 255;
}
