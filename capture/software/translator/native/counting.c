#include "explore.h"

#include "../../../../src/ptcap/decode/native/edge_hash.h"

enum { RAX, RCX };

extern const uint8_t BUMP_LOAD[], BUMP_STORE[], STUB_TARGET[], FIND_CODE[], ARRIVE_PLACE[];
extern const uint8_t QUICK_BUMP_LOAD[], QUICK_BUMP_STORE[];

/* After a stub's code: the branch that leads to it, and the next stub for the same target. */
struct waiting {
    uint32_t displacement, next;
};

#define LOOK_AHEAD 24 /* instructions */
#define STUB_SIZE (STUB_END - STUB)

/* A conditional branch whose taken side has an edge to count, after the block's end. */
struct side_exit {
    uint8_t *displacement;
    const struct instruction *branch;
};

/* The place of an address, or 0 if it is not covered. */
static uint64_t place_of(const struct source *source, uint64_t ip)
{
    for (size_t i = 0; i < source->counting.count; i++) {
        const struct covered *code = &source->counting.covered[i];

        if (code->start <= ip && ip < code->end)
            return edge_place(code->salt, ip - code->start + code->offset);
    }
    return 0;
}

static bool counts(const struct source *source, uint64_t from, uint64_t to)
{
    return place_of(source, from) && place_of(source, to);
}

/* add, or, and, sub, xor, cmp and test: those that always set every arithmetic flag. */
static bool sets_flags(const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction);

    if (*opcode == 0xf6 || *opcode == 0xf7)
        return !(opcode[1] & 0x38);
    return (*opcode < 0x40 && (*opcode & 7) < 6) ||
           memchr("\x80\x81\x83\x84\x85\xa8\xa9", *opcode, 7);
}

/* Whether the code from `ip` is sure to set the flags before it reads any. */
static bool flags_are_dead(struct unit *unit, const struct source *source, uint64_t ip)
{
    for (int i = 0; i < LOOK_AHEAD && !source->counting.is_checked; i++) {
        struct instruction next = {.ip = ip};

        if (!ignores_flags(unit, source, &next))
            break;
        if (next.kind == PLAIN && sets_flags(&next))
            return true;
        if (next.kind != PLAIN && next.kind != JUMP && next.kind != CALL)
            break;
        ip = next.kind == PLAIN ? next.next : next.target;
    }
    return false;
}

static void count(struct unit *unit, const struct source *source, uint64_t from, uint64_t to)
{
    if (!counts(source, from, to))
        return;
    uint64_t index =
        edge_index(edge_source(place_of(source, from)), place_of(source, to), BITMAP_SIZE);
    uint32_t counter = COUNTING_BITMAP + index; /* below the unit, so it wraps */

    begin(unit, T_COUNTING, to);
    if (flags_are_dead(unit, source, to)) {
        uint8_t *code = append_template(unit, T_QUICK_BUMP);

        point(unit, HOLE(code, QUICK_BUMP, LOAD), counter - 1); /* a byte follows each */
        point(unit, HOLE(code, QUICK_BUMP, STORE), counter - 1);
        return;
    }
    append_template(unit, T_SAVE_CX);
    uint8_t *code = append_template(unit, T_BUMP);

    point(unit, HOLE(code, BUMP, LOAD), counter);
    point(unit, HOLE(code, BUMP, STORE), counter);
    append_template(unit, T_RESTORE_CX);
}

/*
 * Appends a branch to `target`, of which `opcode` is all but the displacement. Until the target is
 * translated it leads to a stub. Then it is changed under running threads, so it lies in one word.
 */
static void branch_to(struct unit *unit, const uint8_t *opcode, size_t size, uint64_t target)
{
    static const uint8_t nops[][3] = {{0x90}, {0x66, 0x90}, {0x0f, 0x1f, 0x00}};
    struct entry *entry = find_or_add(unit, target);
    unsigned padding = -(unit->header->used + size) % 8;

    if (!entry)
        return;
    if (!entry->block && padding && padding < 4)
        append(unit, nops[padding - 1], padding);
    append(unit, opcode, size);
    append32(unit, 0);
    if (entry->block)
        return point(unit, end_of(unit) - 4, entry->block);

    struct waiting waiting = {unit->header->used - 4, entry->link};

    entry->link = unit->header->stubs -= STUB_SIZE + sizeof waiting;
    uint8_t *stub = memcpy(unit->memory + entry->link, STUB, STUB_SIZE);

    put64(HOLE(stub, STUB, TARGET), target);
    memcpy(stub + STUB_SIZE, &waiting, sizeof waiting);
    point(unit, end_of(unit) - 4, entry->link);
}

static void jump_to(struct unit *unit, uint64_t target)
{
    begin(unit, T_START, target);
    branch_to(unit, (const uint8_t[]){0xe9}, 1, target);
}

static void publish(struct unit *unit, uint64_t ip, uint32_t offset)
{
    struct entry *entry = find_or_add(unit, ip);
    struct waiting waiting;

    if (!entry)
        return;
    entry->block = offset;
    for (; entry->link; entry->link = waiting.next) {
        memcpy(&waiting, unit->memory + entry->link + STUB_SIZE, sizeof waiting);
        __asm__ volatile("" ::: "memory"); /* the block first */
        point(unit, unit->memory + waiting.displacement, offset);
    }
}

/* Returns the displacement of a side exit that is still to be written, or NULL. */
static uint8_t *conditional_branch(struct unit *unit, const struct source *source,
                                   const struct instruction *branch)
{
    const uint8_t *opcode = opcode_of(branch);
    uint8_t near[] = {0x0f, 0x80 | (opcode[opcode[0] == 0x0f] & 0x0f), 0, 0, 0, 0};

    begin(unit, T_START, branch->ip);
    if (branch->kind == COUNTED) {
        append(unit, branch->bytes, opcode + 1 - branch->bytes);
        APPEND(unit, 2); /* if taken, it skips the next jump */
        begin(unit, T_COUNTING, branch->next);
        APPEND(unit, 0xeb, 5, 0xe9, 0, 0, 0, 0);
    } else if (counts(source, branch->ip, branch->target)) {
        append(unit, near, sizeof near);
    } else {
        branch_to(unit, near, 2, branch->target);
        return NULL;
    }
    return end_of(unit) - 4;
}

static void push_return_address(struct unit *unit, const struct instruction *call)
{
    load_address(unit, RCX, call->next);
    APPEND(unit, 0x51); /* push rcx */
}

static void final_branch(struct unit *unit, const struct source *source,
                         const struct instruction *branch)
{
    if (branch->kind == JUMP) {
        count(unit, source, branch->ip, branch->target);
        jump_to(unit, branch->target);
    } else if (branch->kind == CALL) {
        begin(unit, T_BORROW_CX, branch->ip);
        push_return_address(unit, branch);
        begin(unit, T_COUNTING, branch->target);
        append_template(unit, T_RESTORE_CX);
        count(unit, source, branch->ip, branch->target);
        jump_to(unit, branch->target);
    } else if (branch->kind == SYSCALL) {
        begin(unit, T_START, branch->ip);
        append_template(unit, T_GATE);
        APPEND(unit, 0x0f, 0x05);
        begin(unit, T_START, branch->next);
        load_address(unit, RCX, branch->next);
        jump_to(unit, branch->next);
    } else {
        uint64_t place = place_of(source, branch->ip);

        load_target(unit, branch);
        if (branch->kind == INDIRECT_CALL)
            push_return_address(unit, branch);
        begin(unit, T_COUNTING, branch->ip);
        load_address(unit, RCX, place ? edge_source(place) : 0);
        point(unit, HOLE(append_template(unit, T_FIND), FIND, CODE), COUNTING_CODE);
    }
}

static void translate(struct unit *unit, const struct source *source,
                      const struct instruction *first, const struct instruction *end)
{
    struct side_exit exits[MOST_BRANCHES], *exit = exits;
    const struct instruction *next;
    bool copying = false; /* whether the last piece is a COPY that can be continued */

    for (next = first; next < end && next->kind <= COUNTED; next++) {
        bool is_copied = next->kind == PLAIN && !next->rip_relative;

        if (is_copied && !copying)
            begin(unit, T_COPY, next->ip);
        if ((copying = is_copied)) {
            append(unit, next->bytes, next->next - next->ip);
        } else if (next->kind == PLAIN) {
            translate_rip_relative(unit, next);
        } else {
            uint8_t *displacement = conditional_branch(unit, source, next);

            if (displacement)
                *exit++ = (struct side_exit){displacement, next};
            count(unit, source, next->ip, next->next);
        }
    }
    if (next == end)
        jump_to(unit, end[-1].next);
    else
        final_branch(unit, source, next);
    for (struct side_exit *side = exits; side < exit; side++) {
        point(unit, side->displacement, unit->header->used);
        count(unit, source, side->branch->ip, side->branch->target);
        jump_to(unit, side->branch->target);
    }
}

static void compare(struct unit *unit, uint64_t expected, uint32_t otherwise)
{
    uint8_t *code = append_template(unit, T_COMPARE);

    put64(HOLE(code, COMPARE, NEGATED), -expected);
    point(unit, HOLE(code, COMPARE, STALE), otherwise);
}

/* It fits only while the program has these instructions, if any are given. Returns its offset. */
static uint32_t append_counting_landing(struct unit *unit, uint64_t ip, uint64_t place,
                                        uint32_t otherwise, const uint8_t *code, size_t length)
{
    begin(unit, T_COUNTING, ip);
    if (place)
        append(unit, &place, sizeof place);
    uint32_t offset = unit->header->used;

    append_template(unit, T_LOAD_TARGET);
    compare(unit, ip, otherwise);
    if (length)
        compare_code(unit, ip, code, length, otherwise);
    if (place)
        point(unit, HOLE(append_template(unit, T_ARRIVE), ARRIVE, PLACE), offset - sizeof place);
    append_template(unit, T_CHECKED);
    return offset;
}

void translate_counting(struct unit *unit, const struct source *source, uint64_t ip,
                        bool needs_landing, const struct block *block)
{
    uint32_t *bucket = (uint32_t *)(unit->memory + UNIT_BUCKETS) + ip % LANDINGS, landing = 0;
    const struct instruction *first = block ? block->instructions : NULL, *last = first;
    size_t checked = 0;

    if (unit->header->used == COUNTING_CODE)
        append_template(unit, T_MISS);
    /* Code that can change is followed only up to an instruction that might change it. */
    while (block && !last->stores && last + 1 < first + block->count)
        last++;
    if (block && source->counting.is_checked)
        checked = last->next - ip;
    if (needs_landing)
        landing = append_counting_landing(unit, ip, place_of(source, ip), COUNTING_CODE + *bucket,
                                          checked ? first->bytes : NULL, checked);
    uint32_t offset = unit->header->used;

    if (block)
        translate(unit, source, first, last + 1);
    else if (landing)
        jump_to(unit, ip);
    if (unit->failed)
        return;
    if (block && !source->counting.is_checked)
        publish(unit, ip, offset);
    if (landing)
        __atomic_store_n(bucket, landing - COUNTING_CODE, __ATOMIC_RELEASE);
}
