#include "block.h"

enum { RAX, RCX };

#define FARTHEST (1 << 23) /* the distance of a NEAR entry has 24 bits */

/* The log's word for a path that ends in `last`. */
static uint32_t word_of(const struct unit *unit, unsigned kind, const struct instruction *last)
{
    uint32_t length =
        last ? (uint16_t)(last->next - unit->start) | (last->next - last->ip) << 16 : 0;

    return log_word(kind, unit->branches, unit->taken, length);
}

void lend_r11(struct unit *unit, uint64_t ip)
{
    if (unit->has_r11)
        begin(unit, T_LEND_R11, ip);
    unit->has_r11 = false;
}

void take_r11(struct unit *unit, uint64_t ip)
{
    if (!unit->has_r11)
        begin(unit, T_TAKE_R11, ip);
    unit->has_r11 = true;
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

/* A branch and the jump of its stub make the packets of one indirect branch, and so one entry. */
static void branch_through(struct unit *unit, const struct instruction *branch, uint64_t slot)
{
    unsigned kind = branch->kind == CALL ? LOG_INDIRECT_CALL : LOG_INDIRECT;

    begin(unit, T_FETCH, branch->ip);
    if (branch->kind == CALL) {
        push_return_address(unit, branch);
        begin(unit, T_CALL_OF_STUB, branch->target);
    } else {
        begin(unit, T_JUMP_TO_STUB, branch->ip);
    }
    load_address(unit, RAX, slot);
    APPEND(unit, 0x48, 0x8b, 0x00); /* mov rax, [rax] */
    dispatch(unit, branch->ip, word_of(unit, kind, branch));
}

static void system_call(struct unit *unit, const struct instruction *call)
{
    begin(unit, T_BORROW_CX, call->ip);
    load_address(unit, RCX, call->next);
    uint8_t *code = append_template(unit, T_SYSTEM_CALL);

    put32(HOLE(code, SYSTEM_CALL, WORD), word_of(unit, LOG_KERNEL, call));
    point(unit, HOLE(code, SYSTEM_CALL, ROUTINE), UNIT_SYSTEM_CALL);
}

static struct pending_branch conditional_branch(struct unit *unit, const struct instruction *branch)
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
    return (struct pending_branch){branch, end_of(unit) - 4,  unit->branches, unit->has_r11,
                                   0,      unit->header->used};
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

void translate_straight(struct unit *unit, const struct block *block, const struct instruction *end,
                        struct pending_branch *exits)
{
    const struct instruction *first = block->instructions;
    bool copying = false; /* whether the last piece is a COPY that can be continued */

    for (const struct instruction *next = first; next < end; next++) {
        if (block->can_change && (next == first || next[-1].stores)) {
            check(unit, next, first + block->count);
            copying = false;
        }
        if (unit->has_r11 && next->kind == PLAIN && may_name_r11(next)) {
            lend_r11(unit, next->ip);
            copying = false;
        }
        if (!copying && !next->rip_relative)
            begin(unit, T_COPY, next->ip);
        copying = next->kind == PLAIN && !next->rip_relative;
        if (copying) {
            append(unit, next->bytes, next->next - next->ip);
        } else if (next->kind == PLAIN) {
            translate_rip_relative(unit, next);
        } else if (next->kind != JUMP) {
            struct pending_branch exit = conditional_branch(unit, next);

            exits[exit.branches - 1] = exit;
        }
    }
}

/* Appends the block's last instruction, which always branches. Returns the exits that it adds. */
static unsigned end_block(struct unit *unit, const struct block *block, struct pending_branch *exit)
{
    const struct instruction *last = &block->instructions[block->count - 1];

    if (closes_loop(unit, block, last)) {
        begin(unit, T_START, last->ip);
        APPEND(unit, 0xe9, 0, 0, 0, 0); /* jmp */
        *exit =
            (struct pending_branch){last, end_of(unit) - 4, unit->branches, unit->has_r11, 0, 0};
        return 1;
    }
    take_r11(unit, last->ip);
    if (block->can_change && (block->count == 1 || last[-1].stores))
        check(unit, last, last + 1);
    if (last->kind == NEAR_RETURN)
        log_results(unit, last->ip, block->results);
    if (block->slot)
        branch_through(unit, last, block->slot);
    else
        final_branch(unit, last);
    return 0;
}

uint32_t translate_block(struct unit *unit, const struct block *block)
{
    const struct instruction *last = &block->instructions[block->count - 1];
    struct pending_branch exits[MOST_BRANCHES + 1];
    uint32_t offset = open_block(unit);
    bool goes_on = last->kind <= COUNTED;

    unit->start = block->instructions->ip;
    unit->branches = unit->taken = 0;
    unit->has_r11 = true;
    if (unit->header->kind == PRIVATE)
        log_birth(unit, block->born);
    if (block->arguments)
        log_arguments(unit, unit->start, block->arguments);
    translate_straight(unit, block, last + goes_on, exits);
    unsigned count = unit->branches;

    if (goes_on) {
        take_r11(unit, last->next);
        leave_for(unit, last->next);
    } else {
        count += end_block(unit, block, &exits[count]);
    }
    for (struct pending_branch *exit = exits; exit < exits + count; exit++) {
        point(unit, exit->displacement, unit->header->used);
        unit->branches = exit->branches;
        unit->taken = exit->branch->kind != JUMP;
        unit->has_r11 = exit->has_r11;
        if (closes_loop(unit, block, exit->branch)) {
            repeat_loop(unit, block, exits, exit, offset);
        } else {
            take_r11(unit, exit->branch->target);
            exit->taken_at = unit->header->used;
            leave_for(unit, exit->branch->target);
        }
    }
    return offset;
}
