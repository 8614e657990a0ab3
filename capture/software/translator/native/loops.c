/*
 * A short loop is repeated in its block, so that several rounds make one entry in the log.
 *
 * The copies log nothing. Whichever way a thread leaves one, it first logs the rounds that it has
 * made, and then goes on at the same point of the block itself.
 */
#include "block.h"

#define ROUNDS_AT_ONCE 4
#define LONGEST_LOOP 32 /* instructions */
#define MOST_OF_A_ROUND (MOST_OF_ROUNDS / ROUNDS_AT_ONCE)

bool closes_loop(const struct unit *unit, const struct block *block,
                 const struct instruction *branch)
{
    unsigned branches = 0;

    if ((branch->kind != CONDITIONAL && branch->kind != JUMP) || branch->target != unit->start)
        return false;
    if (unit->header->kind == PRIVATE || block->arguments ||
        branch - block->instructions >= LONGEST_LOOP)
        return false;
    for (const struct instruction *next = block->instructions; next < branch; next++) {
        if (next->kind == CONDITIONAL && next->target == unit->start)
            return false; /* only the first way back is repeated */
        branches += next->kind == CONDITIONAL || next->kind == COUNTED;
    }
    return branches + (branch->kind == CONDITIONAL) <= MOST_OF_A_ROUND;
}

/* The program is at `ip`, as it is at that `offset` once the rounds are logged. */
static void log_rounds(struct unit *unit, unsigned rounds, uint64_t ip, uint32_t offset)
{
    unit->rounds = rounds;
    take_r11(unit, ip);
    uint8_t *code = begin(unit, T_ROUNDS, ip);

    put32(HOLE(code, ROUNDS, WORD),
          rounds_word(unit->of_a_round >> 1, unit->of_a_round & 1, rounds));
    unit->rounds = 0;
    code = begin(unit, T_AFTER_ROUNDS, ip);
    point(unit, HOLE(code, AFTER_ROUNDS, JUMP), offset);
    point(unit, HOLE(code, AFTER_ROUNDS, TRAP), UNIT_TRAP);
}

/* Returns the offset at which to go on after the loop, once the rounds are logged. */
static uint32_t way_out(struct unit *unit, const struct pending_branch *last)
{
    uint32_t offset = unit->header->used;

    if (last->has_r11 || last->branch->kind == JUMP)
        return last->untaken_at;
    unit->branches = last->branches;
    lend_r11(unit, last->branch->next);
    APPEND(unit, 0xe9, 0, 0, 0, 0); /* jmp */
    point(unit, end_of(unit) - 4, last->untaken_at);
    return offset;
}

void repeat_loop(struct unit *unit, const struct block *block, const struct pending_branch *exits,
                 const struct pending_branch *last, uint32_t offset)
{
    struct pending_branch copies[ROUNDS_AT_ONCE][MOST_OF_A_ROUND];
    bool is_conditional = last->branch->kind == CONDITIONAL;

    unit->of_a_round = log_word(0, last->branches, is_conditional, 0);
    for (unsigned rounds = 1; rounds < ROUNDS_AT_ONCE; rounds++) {
        unit->rounds = rounds;
        unit->branches = unit->taken = 0;
        translate_straight(unit, block, last->branch + is_conditional, copies[rounds]);
        if (is_conditional) /* the opposite condition leaves the loop */
            copies[rounds][last->branches - 1].displacement[-1] ^= 1;
    }
    unit->branches = unit->taken = 0;
    log_rounds(unit, ROUNDS_AT_ONCE, unit->start, offset);
    uint32_t untaken_at = way_out(unit, last);

    for (unsigned rounds = 1; rounds < ROUNDS_AT_ONCE; rounds++)
        for (unsigned i = 0; i < last->branches; i++) {
            const struct pending_branch *exit = &exits[i];

            point(unit, copies[rounds][i].displacement, unit->header->used);
            unit->branches = i + 1;
            unit->taken = exit != last;
            unit->has_r11 = copies[rounds][i].has_r11;
            if (unit->taken)
                log_rounds(unit, rounds, exit->branch->target, exit->taken_at);
            else
                log_rounds(unit, rounds, exit->branch->next, untaken_at);
        }
}
