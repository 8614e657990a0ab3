#include "x86.h"

#define MOST_PREFIXES 3
#define READ_AHEAD 16 /* no instruction here is longer */

enum { NO_ENDING = 0xff, REX_W = 8 };

/* What follows each opcode:
 *
 *   o  nothing    m  ModRM           j  a conditional branch's byte      g  it depends on ModRM
 *   b  a byte     M  ModRM, a byte   J  the same, with four              .  not known here
 *   z  2 or 4     Z  ModRM, 2 or 4   s  ModRM, without an F2 or F3 prefix
 *   q  2, 4 or 8  f  ModRM, without F2                                   !  a branch of its own
 */
/* clang-format off */
static const char ONE_BYTE[] = ".mmmbz..mmmmbz.." "mmmmbz..mmmmbz.." "mmmmbz..mmmmbz.." /* 00 */
                               "mmmmbz..mmmmbz.." "................" "oooooooooooooooo" /* 30 */
                               "...m....zZbM...." "jjjjjjjjjjjjjjjj" "MZ.Mmmmmmmmm.g.." /* 60 */
                               "oooooooooo......" "....oooobzoooooo" "bbbbbbbbqqqqqqqq" /* 90 */
                               "MM.!..gg.o......" "mmmm............" "........!!.!...." /* c0 */
                               "......gg......gg";                                      /* f0 */
static const char AFTER_0F[] = "................" "mm............mm" "........ss......" /* 00 */
                               "................" "mmmmmmmmmmmmmmmm" "....ssssmm..m.m." /* 30 */
                               "sssssss.......sf" "M...sss.......ff" "JJJJJJJJJJJJJJJJ" /* 60 */
                               "mmmmmmmmmmmmmmmm" "...m.......m...m" "...m..mm...mmmmm" /* 90 */
                               "........oooooooo" "....s......s...s" "...........s...s" /* c0 */
                               "..........ss..s.";                                      /* f0 */
/* clang-format on */

static size_t modrm_size(const uint8_t *at)
{
    unsigned mod = at[0] >> 6, base = at[0] & 7;
    bool has_sib = mod != 3 && base == 4;

    if (mod == 0)
        return 1 + has_sib + 4 * ((has_sib ? at[1] & 7 : base) == 5);
    return 1 + has_sib + (mod == 1 ? 1 : mod == 2 ? 4 : 0);
}

/* The form of an opcode whose ModRM chooses the instruction. */
static char form_in_group(uint8_t opcode, uint8_t modrm, unsigned *ending)
{
    unsigned choice = modrm >> 3 & 7;

    switch (opcode) {
    case 0x8d: /* lea */
        return modrm >> 6 == 3 ? '.' : 'm';
    case 0xc6: /* mov */
    case 0xc7:
        return choice ? '.' : opcode & 1 ? 'Z' : 'M';
    case 0xf6: /* test, and arithmetic with one operand */
    case 0xf7:
        return choice > 1 ? 'm' : opcode & 1 ? 'Z' : 'M';
    case 0xfe: /* inc, dec */
        return choice < 2 ? 'm' : '.';
    default:
        *ending = choice == 2 ? ENDS_INDIRECT_CALL : choice == 4 ? ENDS_INDIRECT_JUMP : NO_ENDING;
        return choice == 3 || choice == 5 || choice == 7 ? '.' : 'm';
    }
}

static int32_t signed_at(const uint8_t *at, size_t size)
{
    int32_t value;

    memcpy(&value, at, sizeof value);
    return size == 1 ? (int8_t)value : value;
}

/* The instruction's length, or 0. `displacement` is that of a direct branch. */
static size_t decode(const uint8_t *start, unsigned *ending, int32_t *displacement)
{
    const uint8_t *at = start;
    bool is_short = false, has_f2 = false, has_f3 = false;

    for (; at < start + MOST_PREFIXES && memchr("\x66\xf2\xf3\x2e\x3e\x64", *at, 6); at++) {
        is_short |= *at == 0x66;
        has_f2 |= *at == 0xf2;
        has_f3 |= *at == 0xf3;
    }
    uint8_t rex = *at >> 4 == 4 ? *at++ : 0, opcode = *at++;
    char form = opcode == 0x0f ? AFTER_0F[*at++] : ONE_BYTE[opcode];
    size_t wide = is_short && !(rex & REX_W) ? 2 : 4, size = 0;

    *ending = NO_ENDING;
    if (form == 'g')
        form = form_in_group(opcode, *at, ending);
    if (form == '.' || ((form == 's' || form == 'f') && has_f2) || (form == 's' && has_f3))
        return 0;
    if (form == 'j' || form == 'J' || form == '!') {
        size = form == 'j' || opcode == 0xeb ? 1 : opcode == 0xc3 ? 0 : 4;
        *ending = form != '!'      ? ENDS_CONDITIONAL
                  : !size          ? ENDS_RETURN
                  : opcode == 0xe8 ? ENDS_CALL
                                   : ENDS_JUMP;
        *displacement = signed_at(at, size);
        return is_short ? 0 : at + size - start;
    }
    if (form == 'b' || form == 'M')
        size = 1;
    else if (form == 'z' || form == 'Z' || form == 'q')
        size = form == 'q' && rex & REX_W ? 8 : wide;
    if (form != 'o' && form != 'b' && form != 'z' && form != 'q')
        size += modrm_size(at);
    return at + size - start;
}

bool scan_common(const uint8_t *code, size_t size, size_t limit, Scan *scan)
{
    size_t at = 0;
    int32_t displacement = 0;

    scan->count = scan->distance = 0;
    do {
        size_t length =
            size - at >= READ_AHEAD ? decode(code + at, &scan->ending, &displacement) : 0;
        if (!length || scan->count == LONGEST_BLOCK)
            return false;
        at += scan->lengths[scan->count++] = length;
    } while (scan->ending == NO_ENDING && at < limit);

    if (scan->ending == NO_ENDING)
        scan->ending = ENDS_FALL;
    else if (scan->ending <= ENDS_CONDITIONAL)
        scan->distance = at + displacement;
    if (scan->ending == ENDS_CALL && !displacement) /* it only fetches its own address */
        scan->ending = ENDS_JUMP;
    return true;
}

static PyObject *scan_common_block(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *code;
    Py_ssize_t size, limit;
    Scan scan;

    if (!PyArg_ParseTuple(arguments, "y#n", &code, &size, &limit))
        return NULL;
    if (!scan_common((const uint8_t *)code, size, limit, &scan))
        Py_RETURN_NONE;
    return Py_BuildValue("y#IL", scan.lengths, (Py_ssize_t)scan.count, scan.ending,
                         (long long)scan.distance);
}

PyMethodDef X86_FUNCTIONS[] = {
    {"scan_common_block", scan_common_block, METH_VARARGS, NULL},
    {0},
};
