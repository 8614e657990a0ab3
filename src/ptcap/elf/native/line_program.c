/* Runs a DWARF line program, as section 6.2 of the standard defines it.
 *
 * libdw sorts all the rows of a unit by address. That interleaves sequences which overlap, as those
 * of functions that the linker dropped or folded do. Here each sequence stays apart.
 */
#include "native.h"

enum {
    DW_LNS_extended,
    DW_LNS_copy,
    DW_LNS_advance_pc,
    DW_LNS_advance_line,
    DW_LNS_set_file,
    DW_LNS_negate_stmt = 6,
    DW_LNS_const_add_pc = 8,
    DW_LNS_fixed_advance_pc,
};
enum { DW_LNE_end_sequence = 1, DW_LNE_set_address };

/* Past its end, a cursor reads zeros. */
typedef struct {
    const uint8_t *at, *end;
} Cursor;

typedef struct {
    uint64_t address;
    uint32_t line;
    uint32_t file : 31, is_statement : 1;
} Row;

typedef struct {
    uint8_t step, default_is_statement, line_range, opcode_base;
    int8_t line_base;
    uint8_t operand_counts[256];
} Header;

/* The next `size` bytes, which the cursor passes over. */
static Cursor take(Cursor *cursor, uint64_t size)
{
    const uint8_t *start = cursor->at;
    cursor->at += Py_MIN(size, (uint64_t)(cursor->end - start));
    return (Cursor){start, cursor->at};
}

static uint64_t fixed(Cursor *cursor, size_t size)
{
    Cursor field = take(cursor, size);
    uint64_t value = 0;
    memcpy(&value, field.at, field.end - field.at);
    return value;
}

static uint64_t leb128(Cursor *cursor, bool is_signed)
{
    uint64_t value = 0, byte, shift = 0;
    do {
        byte = fixed(cursor, 1);
        value |= shift < 64 ? (byte & 0x7f) << shift : 0;
        shift += 7;
    } while (byte & 0x80);
    return is_signed && byte & 0x40 && shift < 64 ? value | UINT64_MAX << shift : value;
}

/* Leaves the cursor on the program. False if the header is not one that we know. */
static bool read_header(Cursor *cursor, Header *header)
{
    uint64_t length = fixed(cursor, 4);
    size_t offset_size = length == UINT32_MAX ? 8 : 4;
    *cursor = take(cursor, offset_size == 8 ? fixed(cursor, 8) : length);
    uint64_t version = fixed(cursor, 2);
    take(cursor, version >= 5 ? 2 : 0); /* address_size, segment_selector_size */
    Cursor fields = take(cursor, fixed(cursor, offset_size));
    header->step = fixed(&fields, 1);
    take(&fields, version >= 4); /* maximum_operations_per_instruction */
    header->default_is_statement = fixed(&fields, 1) != 0;
    header->line_base = fixed(&fields, 1);
    header->line_range = fixed(&fields, 1);
    header->opcode_base = fixed(&fields, 1);
    for (int opcode = 1; opcode < header->opcode_base; opcode++)
        header->operand_counts[opcode] = fixed(&fields, 1);
    return version >= 2 && version <= 5 && header->line_range && header->opcode_base;
}

typedef enum { NO_ROW, ROW, LAST_ROW } Outcome;

static Outcome run_opcode(Cursor *cursor, const Header *header, Row *state)
{
    uint8_t opcode = fixed(cursor, 1);
    if (opcode >= header->opcode_base) {
        state->address += (opcode - header->opcode_base) / header->line_range * header->step;
        state->line += header->line_base + (opcode - header->opcode_base) % header->line_range;
        return ROW;
    }
    switch (opcode) {
    case DW_LNS_extended: {
        Cursor operands = take(cursor, leb128(cursor, false));
        opcode = fixed(&operands, 1);
        if (opcode == DW_LNE_set_address)
            state->address = fixed(&operands, 8);
        return opcode == DW_LNE_end_sequence ? LAST_ROW : NO_ROW;
    }
    case DW_LNS_copy:
        return ROW;
    case DW_LNS_advance_pc:
        state->address += leb128(cursor, false) * header->step;
        break;
    case DW_LNS_advance_line:
        state->line += leb128(cursor, true);
        break;
    case DW_LNS_set_file:
        state->file = leb128(cursor, false);
        break;
    case DW_LNS_negate_stmt:
        state->is_statement = !state->is_statement;
        break;
    case DW_LNS_const_add_pc:
        state->address += (255 - header->opcode_base) / header->line_range * header->step;
        break;
    case DW_LNS_fixed_advance_pc:
        state->address += fixed(cursor, 2);
        break;
    default:
        for (int operand = 0; operand < header->operand_counts[opcode]; operand++)
            leb128(cursor, false);
    }
    return NO_ROW;
}

/* Appends each whole sequence to the list, or leaves an exception set. */
static void run_program(Cursor *cursor, const Header *header, PyObject *list)
{
    const Row start = {.line = 1, .file = 1, .is_statement = header->default_is_statement};
    Row state = start;
    Array rows = {0};

    while (cursor->at < cursor->end) {
        Outcome outcome = run_opcode(cursor, header, &state);
        if (outcome != NO_ROW && !append(&rows, &state, sizeof state))
            break;
        if (outcome == LAST_ROW) {
            PyObject *sequence = PyBytes_FromStringAndSize(rows.items, rows.count * sizeof(Row));
            bool added = sequence && !PyList_Append(list, sequence);
            Py_XDECREF(sequence);
            if (!added)
                break;
            state = start;
            rows.count = 0;
        }
    }
    PyMem_Free(rows.items);
}

PyObject *line_sequences(PyObject *Py_UNUSED(module), PyObject *program)
{
    Py_buffer view;
    if (PyObject_GetBuffer(program, &view, PyBUF_SIMPLE))
        return NULL;
    Cursor cursor = {view.buf, (uint8_t *)view.buf + view.len};
    Header header;
    PyObject *list = PyList_New(0);
    if (list && read_header(&cursor, &header))
        run_program(&cursor, &header, list);
    PyBuffer_Release(&view);
    if (PyErr_Occurred())
        Py_CLEAR(list);
    return list;
}
