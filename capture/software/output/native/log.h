/*
 * A thread's log of the paths that it took, as both engines write it.
 *
 * A path starts where the one before it led, passes some conditional branches, and ends. An entry
 * needs no table to be understood, and a NEAR one holds no address: so one translation of some
 * code serves wherever that code is loaded. Each entry starts with a word:
 *
 *      31           24 23            8 7     4 3        1     0
 *     |     size      |    length     | kind  | branches | taken |
 *     |      distance, if NEAR        |
 *
 * `taken` is the outcome of the last of the `branches`; the others are not taken. `length` is from
 * the path's start to the end of its last instruction, which has `size` bytes. It is signed, since
 * a path may go on through direct jumps. A direct branch to a stub that only jumps on may be given
 * as one indirect branch, since the packets are the same.
 *
 * A NEAR entry is only that word. A NEAR_CALL adds the call's own displacement and the low half of
 * the stack pointer. The others add 64 bits, an address or a TSC, and the same half.
 *
 * A ROUNDS entry is only a word too. It stands for paths that each lead back to their start: its
 * `length` holds their outcomes, the oldest highest, and its `size` is how many those are.
 *
 * A VALUES entry is no path. Its `length` is its own size, and its `size` the id of its recipe. It
 * adds that half, and 64 bits for each value. Those of a string are followed by 16 bits of length,
 * 16 that tell how it ends, and its bytes, padded to a multiple of 4.
 */
#pragma once

#define LOG_NEAR 0          /* goes on at its start + distance */
#define LOG_NEAR_CALL 1     /* a direct call */
#define LOG_FAR 2           /* like NEAR, to the address */
#define LOG_FAR_CALL 3      /* like NEAR_CALL, to the address */
#define LOG_INDIRECT 4      /* an indirect jump */
#define LOG_INDIRECT_CALL 5 /* an indirect call */
#define LOG_RETURN 6        /* a near return */
#define LOG_KERNEL 7        /* ends in an instruction that enters the kernel, at the TSC */
#define LOG_INTERRUPT 8     /* is taken into the kernel before its first instruction */
#define LOG_RESUME 9        /* comes back from the kernel */
#define LOG_BORN 10         /* the code that follows is known to decoders only from the TSC */
#define LOG_TIME 11         /* the thread was here at the TSC */
#define LOG_VALUES 12       /* arguments or a result, before the instruction that is next */
#define LOG_ROUNDS 13       /* some rounds of a loop */

#define NEAR_SIZE 4
#define NEAR_CALL_SIZE 12
#define LONG_SIZE 16
#define MOST_BRANCHES 7
#define MOST_OF_ROUNDS 16 /* outcomes in one entry */

#define VALUES_HEAD 8
#define LARGEST_VALUES 4352 /* 16 strings, and some to spare */
#define LONGEST_STRING 255
#define STRING_WHOLE 0
#define STRING_LONGER 1
#define STRING_UNREADABLE 2

#ifndef __ASSEMBLER__
#include <stdbool.h>
#include <stdint.h>

/* `rest` is the distance, or the length with the size above it. */
static inline uint32_t log_word(unsigned kind, unsigned branches, bool taken, uint32_t rest)
{
    return rest << 8 | kind << 4 | branches << 1 | taken;
}

/* For so many `rounds` of a path that has these `branches`. */
static inline uint32_t rounds_word(unsigned branches, bool taken, unsigned rounds)
{
    uint32_t outcomes = 0;

    for (unsigned i = 0; i < rounds; i++)
        outcomes = outcomes << branches | taken;
    return log_word(LOG_ROUNDS, 0, false, outcomes | (branches * rounds) << 16);
}

static inline int length_of(uint32_t word)
{
    return (int16_t)(word >> 8);
}

static inline unsigned kind_of(uint32_t word)
{
    return word >> 4 & 15;
}

static inline bool is_kind(uint32_t word, unsigned kind)
{
    return (word & 0xf0) == kind << 4;
}

static inline bool is_call(unsigned kind)
{
    return kind == LOG_NEAR_CALL || kind == LOG_FAR_CALL || kind == LOG_INDIRECT_CALL;
}

static inline unsigned entry_size(uint32_t word)
{
    return kind_of(word) == LOG_NEAR        ? NEAR_SIZE
           : kind_of(word) == LOG_ROUNDS    ? NEAR_SIZE
           : kind_of(word) == LOG_NEAR_CALL ? NEAR_CALL_SIZE
           : kind_of(word) == LOG_VALUES    ? word >> 8 & 0xffff
                                            : LONG_SIZE;
}
#endif
