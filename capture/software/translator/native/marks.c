#include "templates.h"

#define EXTENT(name) {name, name##_END},
const struct template template_code[TEMPLATE_COUNT] = {TEMPLATES(EXTENT)};

const struct mark *mark_at(enum template_name name, uint32_t offset)
{
    const struct template *template = &template_code[name];
    uint32_t size = template->end - template->start;
    uint32_t place = template->start - templates + (offset < size ? offset : size);
    const struct mark *mark = marks;

    while (mark + 1 < marks_end && mark[1].offset <= place)
        mark++;
    return mark;
}
