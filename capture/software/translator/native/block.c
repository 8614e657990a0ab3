#include "block.h"

static void leave_for(struct assembler *a, uint64_t target, bool taken, uint64_t pushed)
{
    const struct template *holes = &layout.templates[EXIT];
    uint8_t *code = begin(a, EXIT, target);

    put32(code + holes->path,
          add_path(a, (struct path){target, pushed, a->born, DIRECT, a->branches, taken}));
    add_link(a, code + holes->link, target);
}

static void dispatch(struct assembler *a, uint64_t ip, enum path_kind kind, uint64_t pushed)
{
    put32(begin(a, DISPATCH, ip) + layout.templates[DISPATCH].path,
          add_path(a, (struct path){0, pushed, a->born, kind, a->branches, 0}));
}

/* push qword [rip + distance]: the return address will lie just past the next template. */
static void push_return_address(struct assembler *a, enum template_name next)
{
    APPEND(a, 0xff, 0x35, layout.templates[next].size, 0, 0, 0);
}

static void system_call(struct assembler *a, const struct instruction *call)
{
    const struct template *holes = &layout.templates[LEAVE_KERNEL];

    put32(begin(a, ENTER_KERNEL, call->ip) + layout.templates[ENTER_KERNEL].path,
          add_path(a, (struct path){.born = a->born, .kind = KERNEL, .branches = a->branches}));
    uint8_t *code = begin(a, LEAVE_KERNEL, call->next);

    put32(code + holes->path, add_path(a, (struct path){.next = call->next, .kind = RESUME}));
    put64(code + holes->address, call->next);
    add_link(a, code + holes->link, call->next);
}

static void conditional_branch(struct assembler *a, const struct instruction *branch)
{
    const uint8_t *opcode = opcode_of(branch), over_exit = layout.templates[EXIT].size;

    if (branch->kind == CONDITIONAL) {
        /* The opposite jump, which the COPY piece before it covers. */
        APPEND(a, 0x70 | ((opcode[opcode[0] == 0x0f] & 0x0f) ^ 1), over_exit);
        a->branches++;
    } else {
        append(a, branch->bytes, opcode + 1 - branch->bytes);
        APPEND(a, 2); /* if taken, it skips the next jump */
        a->branches++;
        begin(a, START, branch->next);
        APPEND(a, 0xeb, over_exit);
    }
    leave_for(a, branch->target, true, 0);
}

static void final_branch(struct assembler *a, const struct instruction *branch)
{
    if (branch->kind == JUMP) {
        leave_for(a, branch->target, false, 0);
    } else if (branch->kind == SYSCALL) {
        system_call(a, branch);
    } else if (branch->kind == CALL) {
        begin(a, START, branch->ip);
        push_return_address(a, EXIT);
        /* Decoders expect no return from a call to the next instruction. */
        leave_for(a, branch->target, false, branch->target == branch->next ? 0 : branch->next);
        append(a, &branch->next, sizeof branch->next);
    } else if (branch->kind == INDIRECT_CALL) {
        load_target(a, branch);
        push_return_address(a, DISPATCH);
        dispatch(a, branch->ip, INDIRECT, branch->next);
        append(a, &branch->next, sizeof branch->next);
    } else {
        load_target(a, branch);
        dispatch(a, branch->ip, branch->kind == NEAR_RETURN ? RETURN : INDIRECT, 0);
    }
}

/* Compares the code with its copy, up to an instruction that might write to what follows it. */
static void check(struct assembler *a, const struct instruction *first,
                  const struct instruction *end)
{
    const struct instruction *last = first;

    while (!last->stores && last + 1 < end)
        last++;
    size_t length = last->next - first->ip;
    unsigned order = length >= 8 ? 3 : length >= 4 ? 2 : length >= 2, size = 1 << order;
    const struct template *holes = &layout.templates[COMPARE_1 + order];
    uint32_t stale = a->used + layout.templates[CHECK].origin - 1;

    begin(a, CHECK, first->ip);
    for (size_t done = 0; done < length; done += size) {
        size_t at = done + size > length ? length - size : done; /* the last may overlap */
        uint8_t *code = append_template(a, COMPARE_1 + order);
        uint64_t expected = 0;

        memcpy(&expected, first->bytes + at, size);
        put64(code + holes->address, first->ip + at);
        put64(code + holes->negated, -expected);
        set_jump(a, code + holes->jump, stale);
    }
    append_template(a, CHECKED);
}

void translate_block(struct assembler *a, const struct block *block)
{
    const struct instruction *first = block->instructions, *end = first + block->count, *next;
    uint32_t offset = a->used;
    bool copying = false; /* whether the last piece is a COPY that can be continued */

    a->start = first->ip;
    a->branches = 0;
    for (next = first; next < end; next++) {
        if (block->can_change && (next == first || next[-1].stores)) {
            check(a, next, end);
            copying = false;
        }
        if (next->kind > COUNTED) {
            final_branch(a, next);
            break;
        }
        if (!copying && !next->rip_relative)
            begin(a, COPY, next->ip);
        copying = next->kind == PLAIN && !next->rip_relative;
        if (copying)
            append(a, next->bytes, next->next - next->ip);
        else if (next->kind == PLAIN)
            translate_rip_relative(a, next);
        else
            conditional_branch(a, next);
    }
    if (next == end)
        leave_for(a, end[-1].next, false, 0);
    publish_block(a, offset);
}
