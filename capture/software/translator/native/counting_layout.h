/*
 * What a counting unit expects around it. A fork server's agent (capture/forking) provides it.
 *
 *     | bitmap | ... | header | table | blocks and landings ->        <- stubs |
 *                    ^ unit           ^ COUNTING_CODE
 */
#pragma once
#include "layout.h"

#define COUNTING_BITMAP (-0x3f000) /* from the unit */
#define BITMAP_SIZE 0x10000
#define LANDINGS 0x4000 /* in the table: by an address's low bits, a landing less COUNTING_CODE */
#define COUNTING_CODE (UNIT_BUCKETS + 4 * LANDINGS)

/* More slots of a thread's area, after those of the registers. */
#define COUNTING_TARGET 64    /* of the branch being looked up */
#define COUNTING_SOURCE 72    /* that branch's edge_source(), or 0 if it does not count */
#define COUNTING_MIXER 256    /* EDGE_MIXER */
#define COUNTING_COUNTERS 264 /* the address of the bitmap */
#define COUNTING_MISS 272     /* the routine for a target with no landing */
#define COUNTING_GO_TO \
    280                   /* the one that looks up the address in rcx, whose value is in its slot */
#define COUNTING_GATE 288 /* the one that takes the system call at rcx */
#define COUNTING_GATES 320 /* by its number's low byte, whether a system call goes there */
