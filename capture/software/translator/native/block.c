#include "block.h"

enum { RAX, RCX };

#define FARTHEST (1 << 23) /* the distance of a NEAR entry has 24 bits */

/* A conditional branch whose taken side is still to be written, after the block's end. */
struct side_exit {
    uint8_t *displacement;
    uint64_t target;
    unsigned branches;
};

/* The log's word for a path that ends in `last`. */
static uint32_t word_of(const struct unit *unit, unsigned kind, const struct instruction *last)
{
    uint32_t length = last ? (last->next - unit->start) | (last->next - last->ip) << 16 : 0;

    return log_word(kind, unit->branches, unit->taken, length);
}

static void dispatch(struct unit *unit, uint64_t ip, uint32_t word)
{
    uint8_t *code = begin(unit, T_DISPATCH, ip);

    put32(HOLE(code, DISPATCH, WORD), word);
    point(unit, HOLE(code, DISPATCH, HOME), UNIT_HOME);
    point(unit, HOLE(code, DISPATCH, TRAP), UNIT_TRAP);
}

static void leave_for(struct unit *unit, uint64_t target)
{
    uint64_t distance = target - unit->start;

    if (!unit_covers(unit, target) || distance + FARTHEST >= 2 * FARTHEST) {
        begin(unit, T_FETCH, target);
        load_address(unit, RAX, target);
        dispatch(unit, target, word_of(unit, LOG_FAR, NULL));
        return;
    }
    uint8_t *code = begin(unit, T_EXIT, target);

    put32(HOLE(code, EXIT, WORD), log_word(LOG_NEAR, unit->branches, unit->taken, distance));
    point(unit, HOLE(code, EXIT, TRAP), UNIT_TRAP);
    add_link(unit, HOLE(code, EXIT, LINK), target);
}

/* rcx has been saved. The push comes last, so that it may fault, and then be tried again. */
static void push_return_address(struct unit *unit, const struct instruction *call)
{
    load_address(unit, RCX, call->next);
    APPEND(unit, 0x51); /* push rcx */
}

static void direct_call(struct unit *unit, const struct instruction *call)
{
    /* Decoders expect no return from a call to the next instruction. */
    if (call->target == call->next || !unit_covers(unit, call->target)) {
        begin(unit, T_FETCH, call->ip);
        load_address(unit, RAX, call->target);
        push_return_address(unit, call);
        unsigned kind = call->target == call->next ? LOG_FAR : LOG_FAR_CALL;

        dispatch(unit, call->ip, word_of(unit, kind, call));
        return;
    }
    begin(unit, T_BORROW_CX, call->ip);
    push_return_address(unit, call);
    uint8_t *code = begin(unit, T_CALL_EXIT, call->target);

    put32(HOLE(code, CALL_EXIT, WORD), word_of(unit, LOG_NEAR_CALL, call));
    put32(HOLE(code, CALL_EXIT, DISPLACEMENT), call->target - call->next);
    point(unit, HOLE(code, CALL_EXIT, TRAP), UNIT_TRAP);
    add_link(unit, HOLE(code, CALL_EXIT, LINK), call->target);
}

static void system_call(struct unit *unit, const struct instruction *call)
{
    begin(unit, T_BORROW_CX, call->ip);
    load_address(unit, RCX, call->next);
    uint8_t *code = append_template(unit, T_SYSTEM_CALL);

    put32(HOLE(code, SYSTEM_CALL, WORD), word_of(unit, LOG_KERNEL, call));
    point(unit, HOLE(code, SYSTEM_CALL, ROUTINE), UNIT_SYSTEM_CALL);
}

static struct side_exit conditional_branch(struct unit *unit, const struct instruction *branch)
{
    const uint8_t *opcode = opcode_of(branch);

    if (branch->kind == CONDITIONAL) {
        APPEND(unit, 0x0f, 0x80 | (opcode[opcode[0] == 0x0f] & 0x0f), 0, 0, 0, 0);
        unit->branches++;
    } else {
        append(unit, branch->bytes, opcode + 1 - branch->bytes);
        APPEND(unit, 2); /* if taken, it skips the next jump */
        unit->branches++;
        begin(unit, T_START, branch->next);
        APPEND(unit, 0xeb, 5);
        unit->taken = true;
        begin(unit, T_START, branch->target);
        unit->taken = false;
        APPEND(unit, 0xe9, 0, 0, 0, 0);
    }
    return (struct side_exit){end_of(unit) - 4, branch->target, unit->branches};
}

static void final_branch(struct unit *unit, const struct instruction *branch)
{
    if (branch->kind == JUMP) {
        leave_for(unit, branch->target);
    } else if (branch->kind == SYSCALL) {
        system_call(unit, branch);
    } else if (branch->kind == CALL) {
        direct_call(unit, branch);
    } else if (branch->kind == INDIRECT_CALL) {
        load_target(unit, branch);
        push_return_address(unit, branch);
        dispatch(unit, branch->ip, word_of(unit, LOG_INDIRECT_CALL, branch));
    } else {
        unsigned kind = branch->kind == NEAR_RETURN ? LOG_RETURN : LOG_INDIRECT;

        load_target(unit, branch);
        dispatch(unit, branch->ip, word_of(unit, kind, branch));
    }
}

void compare_code(struct unit *unit, uint64_t ip, const uint8_t *bytes, size_t length,
                  uint32_t stale)
{
    static const uint8_t loads[][3] = {
        {0x0f, 0xb6, 0x00},
        {0x0f, 0xb7, 0x00},
        {0x40, 0x8b, 0x00},
        {0x48, 0x8b, 0x00},
    }; /* of 1, 2, 4 and 8 bytes: rax = [rax] */
    unsigned order = length >= 8 ? 3 : length >= 4 ? 2 : length >= 2, size = 1 << order;

    for (size_t done = 0; done < length; done += size) {
        size_t at = done + size > length ? length - size : done; /* the last may overlap */
        uint64_t expected = 0;

        memcpy(&expected, bytes + at, size);
        load_address(unit, RAX, ip + at);
        append(unit, loads[order], sizeof loads[order]);
        uint8_t *code = append_template(unit, T_COMPARE);

        put64(HOLE(code, COMPARE, NEGATED), -expected);
        point(unit, HOLE(code, COMPARE, STALE), stale);
    }
}

/* Compares the code with its copy, up to an instruction that might write to what follows it. */
static void check(struct unit *unit, const struct instruction *first, const struct instruction *end)
{
    const struct instruction *last = first;

    while (!last->stores && last + 1 < end)
        last++;
    uint8_t *start = begin(unit, T_CHECK, first->ip);

    point(unit, HOLE(start, CHECK, TRAP), UNIT_TRAP);
    compare_code(unit, first->ip, first->bytes, last->next - first->ip,
                 HOLE(start, CHECK, STALE) - unit->memory);
    append_template(unit, T_CHECKED);
}

static void log_birth(struct unit *unit, uint64_t born)
{
    uint8_t *code = begin(unit, T_BORN, unit->start);

    put32(HOLE(code, BORN, LOW), born);
    put32(HOLE(code, BORN, HIGH), born >> 32);
    point(unit, HOLE(code, BORN, TRAP), UNIT_TRAP);
}

uint32_t translate_block(struct unit *unit, const struct block *block)
{
    const struct instruction *first = block->instructions, *end = first + block->count, *next;
    struct side_exit exits[MOST_BRANCHES];
    uint32_t offset = unit->header->used;
    bool copying = false; /* whether the last piece is a COPY that can be continued */

    unit->start = first->ip;
    unit->branches = unit->taken = 0;
    if (unit->header->kind == PRIVATE)
        log_birth(unit, block->born);
    if (block->arguments)
        log_arguments(unit, first->ip, block->arguments);
    for (next = first; next < end && next->kind <= COUNTED; next++) {
        if (block->can_change && (next == first || next[-1].stores)) {
            check(unit, next, end);
            copying = false;
        }
        if (!copying && !next->rip_relative)
            begin(unit, T_COPY, next->ip);
        copying = next->kind == PLAIN && !next->rip_relative;
        if (copying) {
            append(unit, next->bytes, next->next - next->ip);
        } else if (next->kind == PLAIN) {
            translate_rip_relative(unit, next);
        } else {
            struct side_exit exit = conditional_branch(unit, next);

            exits[exit.branches - 1] = exit;
        }
    }
    if (next == end) {
        leave_for(unit, end[-1].next);
    } else {
        if (block->can_change && (next == first || next[-1].stores))
            check(unit, next, end);
        if (next->kind == NEAR_RETURN)
            log_results(unit, next->ip, block->results);
        final_branch(unit, next);
    }
    unit->taken = true;
    for (unsigned count = unit->branches, i = 0; i < count; i++) {
        point(unit, exits[i].displacement, unit->header->used);
        unit->branches = exits[i].branches;
        leave_for(unit, exits[i].target);
    }
    return offset;
}
