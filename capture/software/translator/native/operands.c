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

static size_t size_of(const struct instruction *instruction)
{
    return instruction->next - instruction->ip;
}

static uint8_t rex_of(const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction);

    return opcode > instruction->bytes && is_rex(opcode[-1]) ? opcode[-1] : 0;
}

/* How an instruction names its operands. */
struct encoding {
    unsigned extensions; /* REX_R, REX_X and REX_B, from whichever prefix */
    unsigned third;      /* the register that the prefix names, or 0 */
    size_t modrm;        /* where that byte is, if there is one */
};

static bool has_long_prefix(const uint8_t *opcode)
{
    return *opcode == VEX_3 || *opcode == EVEX || (*opcode == XOP && (opcode[1] & 0x1f) >= 8);
}

static struct encoding encoding_of(const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction);
    size_t at = opcode - instruction->bytes;

    if (*opcode == VEX_2)
        return (struct encoding){~opcode[1] >> 5 & REX_R, ~opcode[1] >> 3 & 15, at + 3};
    if (has_long_prefix(opcode))
        return (struct encoding){~opcode[1] >> 5 & 7, ~opcode[2] >> 3 & 15,
                                 at + (*opcode == EVEX ? 5 : 4)};
    at += *opcode != 0x0f ? 1 : opcode[1] == 0x38 || opcode[1] == 0x3a ? 3 : 2;
    return (struct encoding){rex_of(instruction) & 7, 0, at};
}

/* Whether an extension and these three bits make 11. */
static bool is_eleven(unsigned extension, unsigned bits)
{
    return extension && (bits & 7) == 3;
}

/* It never misses r11, but may take xmm11 or an immediate for it. */
bool may_name_r11(const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction),
                  *end = instruction->bytes + size_of(instruction);
    struct encoding encoding = encoding_of(instruction);
    const uint8_t *modrm = instruction->bytes + encoding.modrm;
    unsigned extensions = encoding.extensions;

    if (encoding.third == 11)
        return true;
    if (modrm >= end || (*opcode & 0xf0) == 0xb0) /* any register is in the opcode */
        return is_eleven(extensions & REX_B, modrm[-1]);
    if (is_eleven(extensions & REX_R, *modrm >> 3) || is_eleven(extensions & REX_B, *modrm))
        return true;
    bool has_sib = *modrm < 0xc0 && (*modrm & 7) == 4 && modrm + 1 < end;

    return has_sib && (is_eleven(extensions & REX_X, modrm[1] >> 3) ||
                       is_eleven(extensions & REX_B, modrm[1]));
}

/* The bits that extend a base and an index register meant nothing with rip, so they may be set. */
static void clear_extensions(uint8_t *opcode, bool has_rex)
{
    if (has_long_prefix(opcode))
        opcode[1] |= 0x60; /* inverted */
    else if (has_rex)
        opcode[-1] &= ~(REX_X | REX_B);
}

void translate_rip_relative(struct unit *unit, const struct instruction *instruction)
{
    const uint8_t *opcode = opcode_of(instruction), rex = rex_of(instruction);
    size_t size = size_of(instruction);
    bool is_known = unit->header->kind != RELOCATABLE;
    uint8_t code[LONGEST_INSTRUCTION];

    if (is_known && *opcode == 0x8d && (rex & REX_W) == REX_W) { /* a lea becomes a mov */
        begin(unit, T_START, instruction->ip);
        APPEND(unit, REX_W | (rex & REX_R ? REX_B : 0), 0xb8 | (opcode[1] >> 3 & 7));
        append(unit, &instruction->target, sizeof instruction->target);
        return;
    }
    memcpy(code, instruction->bytes, size);
    clear_extensions(code + (opcode - instruction->bytes), rex);
    struct encoding encoding = encoding_of(instruction);
    uint8_t *modrm = code + encoding.modrm;

    if (is_known && instruction->target <= INT32_MAX && size < LONGEST_INSTRUCTION) {
        begin(unit, T_START, instruction->ip);
        append(unit, code, modrm - code);
        APPEND(unit, (*modrm & 0x38) | 4, 0x25); /* [disp32] */
        append32(unit, instruction->target);
        append(unit, modrm + 5, code + size - (modrm + 5));
        return;
    }
    enum spare spare = RBP;

    while (spare == (encoding.third & 7) || spare == (*modrm >> 3 & 7))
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
    const uint8_t *opcode = opcode_of(branch), *end = branch->bytes + size_of(branch);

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
    bool needs_r11 = unit->has_r11 && may_name_r11(branch);

    if (needs_r11)
        append_template(unit, T_LEND_R11);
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
    if (needs_r11)
        append_template(unit, T_RELOAD_R11);
}
