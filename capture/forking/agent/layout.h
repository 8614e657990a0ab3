/*
 * What a fork server adds to a program. It is always at HOME, and memory.py maps it:
 *
 *     | bitmap | control | private | agent | counting unit ... | touched | input ... | copy ... |
 *
 * `private` and `copy` are each process's own. The supervisor and the caller share the rest.
 */
#pragma once
#include "../../software/translator/native/counting_layout.h"

#define HOME 0x7e7000000000
#define CONTROL (HOME + 0x10000)
#define PRIVATE (HOME + 0x20000) /* the first thread's area, and then struct process */
#define UNIT (HOME - COUNTING_BITMAP)
#define TOUCHED (HOME + 0xf000000)   /* for AFL: not 0 where any run's bitmap was not */
#define INPUT (HOME + 0x10000000)    /* for a persistent function: 32 bits of size, and the bytes */
#define COPY_END (HOME + 0x30000000) /* where the bytes that it is given end, before a hole */

/* An area is the agent's stack, and then the thread's slots, which GS points at. */
#define AREA_BYTES 0x2000
#define AREA_STACK 0x1600

/* The slots that the translator does not know. */
#define SLOT_RESUME 80 /* the routine by which to leave the agent, or on entering the reason */
#define SLOT_MASK 88   /* the program's signal mask, while the agent blocks everything */
#define SLOT_EFLAGS 96
#define SLOT_RSP 104
#define SLOT_OTHERS 112 /* rbx, r8 to r10, and r12 to r15 */
#define SLOT_SELF 296

#define REASON_START 0
#define REASON_MISS 1
#define REASON_GATE 2
