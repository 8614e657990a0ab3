/* Re-encodes the operands of instructions that cannot run elsewhere as they are. */
#include "block.h"

enum { FS = 0x64, ADDRESS_SIZE = 0x67, REX_W = 0x48, REX_R = 4, REX_X = 2, REX_B = 1 };
enum { VEX_2 = 0xc5, VEX_3 = 0xc4, EVEX = 0x62, XOP = 0x8f };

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
 * Puts a register that the instruction does not use in rip's place, and returns it. The bit that
 * extends a base register meant nothing with rip, so it may be set, and has to be cleared.
 */
static enum spare replace_rip(uint8_t *opcode, bool has_rex)
{
    uint8_t *modrm;
    unsigned third_operand = 0;
    enum spare spare = RBP;

    if (*opcode == VEX_2) {
        third_operand = ~opcode[1] >> 3 & 7;
        modrm = opcode + 3;
    } else if (*opcode == VEX_3 || *opcode == EVEX || (*opcode == XOP && (opcode[1] & 0x1f) >= 8)) {
        opcode[1] |= 0x20; /* inverted */
        third_operand = ~opcode[2] >> 3 & 7;
        modrm = opcode + (*opcode == EVEX ? 5 : 4);
    } else {
        if (has_rex)
            opcode[-1] &= ~REX_B;
        modrm = opcode + (*opcode != 0x0f ? 1 : opcode[1] == 0x38 || opcode[1] == 0x3a ? 3 : 2);
    }
    while (spare == third_operand || spare == (*modrm >> 3 & 7))
        spare++;
    *modrm = 0x80 | (*modrm & 0x38) | spare; /* [spare + disp32] */
    return spare;
}

void translate_rip_relative(struct assembler *a, const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction), rex = rex_of(instruction);
    size_t size = instruction->next - instruction->ip;
    uint8_t code[16];

    if (*opcode == 0x8d && (rex & REX_W) == REX_W) { /* a lea becomes a mov of its result */
        begin(a, START, instruction->ip);
        APPEND(a, REX_W | (rex & REX_R ? REX_B : 0), 0xb8 | (opcode[1] >> 3 & 7));
        append(a, &instruction->target, sizeof instruction->target);
        return;
    }
    memcpy(code, instruction->bytes, size);
    unsigned which = replace_rip(code + (opcode - instruction->bytes), rex) - RBP;

    put64(begin(a, BORROW + which, instruction->ip) + layout.templates[BORROW].address,
          instruction->next);
    append(a, code, size);
    begin(a, GIVE_BACK + which, instruction->next);
}

/* Saves rax, and puts the target of an indirect branch in it. A return also pops. */
void load_target(struct assembler *a, const struct instruction *branch)
{
    const uint8_t *opcode = opcode_of(branch), *end = branch->bytes + (branch->next - branch->ip);

    begin(a, FETCH, branch->ip);
    if (*opcode == 0xc3) {
        APPEND(a, 0x58); /* pop rax */
        return;
    }
    if (*opcode == 0xc2) {
        uint32_t popped = 8 + (opcode[1] | opcode[2] << 8);

        APPEND(a, REX_W, 0x8b, 0x04, 0x24); /* mov rax, [rsp] */
        APPEND(a, REX_W, 0x8d, 0xa4, 0x24); /* lea rsp, [rsp + popped] */
        append(a, &popped, sizeof popped);
        return;
    }
    if (has_prefix(branch, FS))
        APPEND(a, FS);
    if (branch->rip_relative) {
        APPEND(a, REX_W, 0xa1); /* mov rax, [absolute] */
        append(a, &branch->target, sizeof branch->target);
        return;
    }
    if (has_prefix(branch, ADDRESS_SIZE))
        APPEND(a, ADDRESS_SIZE);
    APPEND(a, REX_W | (rex_of(branch) & (REX_X | REX_B)), 0x8b, opcode[1] & 0xc7); /* mov rax, */
    append(a, opcode + 2, end - (opcode + 2));
}
