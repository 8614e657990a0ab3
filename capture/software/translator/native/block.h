/*
 * A block is the code from an address to its first branch that is always taken. In a shared unit
 * it goes on through direct jumps nearby, which then cost nothing.
 */
#pragma once
#include "unit.h"

/* As in instruction_kinds.py. The kinds after SYSCALL are left to single-stepping. */
enum kind {
    PLAIN,
    CONDITIONAL,
    COUNTED,
    JUMP,
    CALL,
    INDIRECT_JUMP,
    INDIRECT_CALL,
    NEAR_RETURN,
    SYSCALL,
};

struct instruction {
    const uint8_t *bytes;
    uint64_t ip, next;
    uint64_t target; /* of a direct branch, or of an operand that is relative to rip */
    enum kind kind;
    bool rip_relative;
    bool stores; /* set only in code that can change */
};

#define MOST_INSTRUCTIONS 128
#define LARGEST_TRANSLATION 32768 /* bytes, of a block and a landing */

struct block {
    struct instruction instructions[MOST_INSTRUCTIONS];
    unsigned count;
    uint64_t slot; /* if it ends in a branch to a stub, as of the PLT: the one that this jumps by */
    bool can_change;
    uint64_t born;       /* in a private unit, the TSC from which decoders know its code */
    PyObject *arguments; /* the recipe of the values to log as it starts, or NULL */
    PyObject *results;   /* a tuple of those to log before a return */
};

/* Returns the offset of the translation, which nothing leads to yet. */
uint32_t translate_block(struct unit *unit, const struct block *block);

/* Appends code that goes to the offset `stale` unless `bytes` are at `ip`. It uses rax and rcx. */
void compare_code(struct unit *unit, uint64_t ip, const uint8_t *bytes, size_t length,
                  uint32_t stale);

/* A branch whose taken side is still to be written, after the block's end. */
struct pending_branch {
    const struct instruction *branch;
    uint8_t *displacement;
    unsigned branches;
    bool has_r11;
    uint32_t taken_at, untaken_at; /* the offsets of its two sides, once they are written */
};

/* These give r11 to the program and take it back, unless it is there. The program is at `ip`. */
void lend_r11(struct unit *unit, uint64_t ip);
void take_r11(struct unit *unit, uint64_t ip);

/* Appends instructions that do not end a block, and adds each conditional one to `exits`. */
void translate_straight(struct unit *unit, const struct block *block, const struct instruction *end,
                        struct pending_branch *exits);

/* loops.c */
bool closes_loop(const struct unit *unit, const struct block *block,
                 const struct instruction *branch);
/* Appends the taken side of `last`. `exits` are those before it, and `offset` is the block's. */
void repeat_loop(struct unit *unit, const struct block *block, const struct pending_branch *exits,
                 const struct pending_branch *last, uint32_t offset);

/* hooks.c */
void log_arguments(struct unit *unit, uint64_t ip, PyObject *recipe);
void log_results(struct unit *unit, uint64_t ip, PyObject *recipes);

/* operands.c */
bool has_prefix(const struct instruction *instruction, uint8_t prefix);
const uint8_t *opcode_of(const struct instruction *instruction);
bool may_name_r11(const struct instruction *instruction);
void translate_rip_relative(struct unit *unit, const struct instruction *instruction);
void load_target(struct unit *unit, const struct instruction *branch);
