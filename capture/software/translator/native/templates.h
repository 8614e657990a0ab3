/* The templates of templates.S, and the places within them that get filled in. */
#pragma once
#include <stdint.h>

/* clang-format off */
#define TEMPLATES(X) \
    X(COPY) X(START) X(BORROW_BP) X(BORROW_SI) X(BORROW_DI) X(BORROW_CX) X(GIVE_BACK_BP) \
    X(GIVE_BACK_SI) X(GIVE_BACK_DI) X(EXIT) X(CALL_EXIT) X(FETCH) X(DISPATCH) X(LANDING) \
    X(SYSTEM_CALL) X(BORN) X(CHECK) X(COMPARE) X(CHECKED) X(ROUTINES) X(AWAIT) X(IF_AWAITED) \
    X(OPEN_VALUES) X(PUT_WORD) X(PUT_STRING) X(CLOSE_VALUES) X(UNFETCH) X(ROUNDS) X(AFTER_ROUNDS) \
    X(COUNTING) X(SAVE_CX) X(RESTORE_CX) X(BUMP) X(STUB) X(FIND) X(MISS) X(LOAD_TARGET) X(ARRIVE) \
    X(GATE) X(QUICK_BUMP) X(LEND_R11) X(TAKE_R11) X(RELOAD_R11) X(JUMP_TO_STUB) \
    X(CALL_OF_STUB)
/* clang-format on */

#define NAME(name) T_##name,
enum template_name { TEMPLATES(NAME) TEMPLATE_COUNT };
#undef NAME

#define DECLARE(name) extern const uint8_t name[], name##_END[];
TEMPLATES(DECLARE)
#undef DECLARE

extern const uint8_t EXIT_WORD[], EXIT_LINK[], EXIT_TRAP[];
extern const uint8_t CALL_EXIT_WORD[], CALL_EXIT_DISPLACEMENT[], CALL_EXIT_LINK[], CALL_EXIT_TRAP[];
extern const uint8_t ROUNDS_WORD[], AFTER_ROUNDS_JUMP[], AFTER_ROUNDS_TRAP[];
extern const uint8_t DISPATCH_WORD[], DISPATCH_HOME[], DISPATCH_TRAP[];
extern const uint8_t LANDING_HOME[], LANDING_LINK[], LANDING_TRAP[];
extern const uint8_t SYSTEM_CALL_WORD[], SYSTEM_CALL_ROUTINE[];
extern const uint8_t BORN_LOW[], BORN_HIGH[], BORN_TRAP[];
extern const uint8_t CHECK_STALE[], CHECK_TRAP[], COMPARE_NEGATED[], COMPARE_STALE[];
extern const uint8_t ROUTINES_SYSTEM_CALL[], ROUTINES_TRAP[], ROUTINES_SAVED[];
extern const uint8_t ROUTINES_BLOCKED[], ROUTINES_SENT[], ROUTINES_MAP[];
extern const uint8_t AWAIT_HOME[], AWAIT_TABLE[], OPEN_VALUES_TRAP[], CLOSE_VALUES_WORD[];
extern const uint8_t IF_AWAITED_HOME[], IF_AWAITED_TABLE[], IF_AWAITED_ELSE[];

/* In a copy of template `name` at `code`, the place `name`_`what`. */
#define HOLE(code, name, what) ((code) + (name##_##what - name))

struct mark {
    uint16_t offset; /* from `templates` */
    uint8_t at;
    uint8_t unlog;  /* bytes to take back from the log */
    uint32_t saved; /* a bit for each slot that holds its register's value */
};

extern const uint8_t templates[];
extern const struct mark marks[], marks_end[];

struct template
{
    const uint8_t *start, *end;
};

extern const struct template template_code[TEMPLATE_COUNT];

/* The mark that holds `offset` bytes after the start of a copy of a template. */
const struct mark *mark_at(enum template_name name, uint32_t offset);
