/* Re-encodes the operands of instructions that cannot run elsewhere as they are. */
#include "block.h"

enum { FS = 0x64, ADDRESS_SIZE = 0x67, REX_W = 0x48, REX_R = 4, REX_X = 2, REX_B = 1 };
enum { VEX_2 = 0xc5, VEX_3 = 0xc4, EVEX = 0x62, XOP = 0x8f };

#define LONGEST_INSTRUCTION 15

/* No instruction with a memory operand uses these implicitly, and none names all three. */
enum spare { RBP = 5, RSI, RDI };

static bool is_rex(uint8_t byte)
{
    return (byte & 0xf0) == 0x40;
}

const uint8_t *opcode_of(const struct instruction *instruction)
{
    static const char legacy[] = "\x26\x2e\x36\x3e\x64\x65\x66\x67\xf0\xf2\xf3";
    const uint8_t *at = instruction->bytes;

    while (is_rex(*at) || memchr(legacy, *at, sizeof legacy - 1))
        at++;
    return at;
}

bool has_prefix(const struct instruction *instruction, uint8_t prefix)
{
    return memchr(instruction->bytes, prefix, opcode_of(instruction) - instruction->bytes);
}

static uint8_t rex_of(const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction);

    return opcode > instruction->bytes && is_rex(opcode[-1]) ? opcode[-1] : 0;
}

/*
 * Returns the ModRM byte, and in `third` any register that the prefix names. The bits that extend
 * a base and an index register meant nothing with rip, so they may be set, and are cleared.
 */
static uint8_t *prepare_modrm(uint8_t *opcode, bool has_rex, unsigned *third)
{
    if (*opcode == VEX_2) {
        *third = ~opcode[1] >> 3 & 7;
        return opcode + 3;
    }
    if (*opcode == VEX_3 || *opcode == EVEX || (*opcode == XOP && (opcode[1] & 0x1f) >= 8)) {
        opcode[1] |= 0x60; /* inverted */
        *third = ~opcode[2] >> 3 & 7;
        return opcode + (*opcode == EVEX ? 5 : 4);
    }
    if (has_rex)
        opcode[-1] &= ~(REX_X | REX_B);
    return opcode + (*opcode != 0x0f ? 1 : opcode[1] == 0x38 || opcode[1] == 0x3a ? 3 : 2);
}

void translate_rip_relative(struct unit *unit, const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction), rex = rex_of(instruction);
    size_t size = instruction->next - instruction->ip;
    bool is_known = unit->header->kind != RELOCATABLE;
    uint8_t code[LONGEST_INSTRUCTION];
    unsigned third = 0;

    if (is_known && *opcode == 0x8d && (rex & REX_W) == REX_W) { /* a lea becomes a mov */
        begin(unit, T_START, instruction->ip);
        APPEND(unit, REX_W | (rex & REX_R ? REX_B : 0), 0xb8 | (opcode[1] >> 3 & 7));
        append(unit, &instruction->target, sizeof instruction->target);
        return;
    }
    memcpy(code, instruction->bytes, size);
    uint8_t *modrm = prepare_modrm(code + (opcode - instruction->bytes), rex, &third);

    if (is_known && instruction->target <= INT32_MAX && size < LONGEST_INSTRUCTION) {
        begin(unit, T_START, instruction->ip);
        append(unit, code, modrm - code);
        APPEND(unit, (*modrm & 0x38) | 4, 0x25); /* [disp32] */
        append32(unit, instruction->target);
        append(unit, modrm + 5, code + size - (modrm + 5));
        return;
    }
    enum spare spare = RBP;

    while (spare == third || spare == (*modrm >> 3 & 7))
        spare++;
    *modrm = 0x80 | (*modrm & 0x38) | spare; /* [spare + disp32] */
    if (!is_known)
        put32(modrm + 1, instruction->target);
    begin(unit, T_BORROW_BP + spare - RBP, instruction->ip);
    load_address(unit, spare, is_known ? instruction->next : 0);
    append(unit, code, size);
    begin(unit, T_GIVE_BACK_BP + spare - RBP, instruction->next);
}

/* Saves rax and rcx, and puts the target of an indirect branch in rax. A return also pops. */
void load_target(struct unit *unit, const struct instruction *branch)
{
    const uint8_t *opcode = opcode_of(branch), *end = branch->bytes + (branch->next - branch->ip);

    begin(unit, T_FETCH, branch->ip);
    if (*opcode == 0xc3) {
        APPEND(unit, 0x58); /* pop rax */
        return;
    }
    if (*opcode == 0xc2) {
        APPEND(unit, REX_W, 0x8b, 0x04, 0x24); /* mov rax, [rsp] */
        APPEND(unit, REX_W, 0x8d, 0xa4, 0x24); /* lea rsp, [rsp + popped] */
        append32(unit, 8 + (opcode[1] | opcode[2] << 8));
        return;
    }
    if (branch->rip_relative)
        load_address(unit, 0, branch->target);
    if (has_prefix(branch, FS))
        APPEND(unit, FS);
    if (has_prefix(branch, ADDRESS_SIZE))
        APPEND(unit, ADDRESS_SIZE);
    if (branch->rip_relative) {
        APPEND(unit, REX_W, 0x8b, 0x00); /* mov rax, [rax] */
    } else {
        APPEND(unit, REX_W | (rex_of(branch) & (REX_X | REX_B)), 0x8b, opcode[1] & 0xc7);
        append(unit, opcode + 2, end - (opcode + 2)); /* mov rax, the branch's operand */
    }
}
