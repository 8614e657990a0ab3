#include "assembler.h"

#define LINKED 0xe9
#define NEXT_LINK 15 /* from a link, the offset of the one before it with the same target */

struct layout layout;

/* The value of a key in one of the cache's dicts, or 0. */
static uint32_t get(struct assembler *a, PyObject *dict, uint64_t ip)
{
    PyObject *key = PyLong_FromUnsignedLongLong(ip);
    PyObject *value = key ? PyDict_GetItemWithError(dict, key) : NULL;

    a->failed |= !key;
    Py_XDECREF(key);
    return value ? PyLong_AsLong(value) : 0;
}

static void set(struct assembler *a, PyObject *dict, uint64_t ip, uint32_t offset)
{
    PyObject *key = PyLong_FromUnsignedLongLong(ip), *value = PyLong_FromLong(offset);

    a->failed |= !key || !value || PyDict_SetItem(dict, key, value);
    Py_XDECREF(key);
    Py_XDECREF(value);
}

static void extend(struct assembler *a, PyObject *array, const void *item, size_t size)
{
    Py_ssize_t before = PyByteArray_GET_SIZE(array);

    if (PyByteArray_Resize(array, before + size))
        a->failed = true;
    else
        memcpy(PyByteArray_AS_STRING(array) + before, item, size);
}

void append(struct assembler *a, const void *code, size_t size)
{
    memcpy(a->memory + a->used, code, size);
    a->used += size;
}

void set_jump(struct assembler *a, uint8_t *displacement, uint32_t destination)
{
    put32(displacement, a->memory + destination - (displacement + 4));
}

/* mov ecx, origin; jmp trap */
static void fill_trap(struct assembler *a, uint8_t *origin)
{
    put32(origin, origin - 1 - a->memory);
    set_jump(a, origin + 5, layout.trap);
}

uint8_t *append_template(struct assembler *a, enum template_name name)
{
    const struct template *template = &layout.templates[name];
    uint8_t *code = a->memory + a->used;

    if (template->size)
        append(a, template->code, template->size);
    if (template->origin)
        fill_trap(a, code + template->origin);
    if (template->second_origin)
        fill_trap(a, code + template->second_origin);
    if (template->cache)
        set_jump(a, code + template->cache, 0);
    return code;
}

uint8_t *begin(struct assembler *a, enum template_name name, uint64_t ip)
{
    struct piece piece = {a->used, name, a->branches, ip - a->start, ip, a->born};

    extend(a, a->pieces, &piece, sizeof piece);
    return append_template(a, name);
}

uint32_t add_path(struct assembler *a, struct path path)
{
    uint32_t id = a->first_path + PyByteArray_GET_SIZE(a->paths) / sizeof path;

    extend(a, a->paths, &path, sizeof path);
    return id;
}

/* Other threads may be running this code, so the opcode changes last. */
static void switch_on(struct assembler *a, uint8_t *link, uint32_t destination)
{
    set_jump(a, link + 1, destination);
    __atomic_store_n(link, LINKED, __ATOMIC_RELEASE);
}

void add_link(struct assembler *a, uint8_t *link, uint64_t ip)
{
    uint32_t block = get(a, a->blocks, ip);

    put32(link + NEXT_LINK, get(a, a->links, ip));
    set(a, a->links, ip, link - a->memory);
    if (block)
        switch_on(a, link, block);
}

void add_landing(struct assembler *a, uint64_t ip)
{
    const struct template *holes = &layout.templates[LANDING];
    uint32_t *slot = (uint32_t *)(a->memory + layout.table) + (ip & 0xffff), offset = a->used;

    if (get(a, a->landings, ip))
        return;
    uint8_t *code = begin(a, LANDING, ip);

    put64(code + holes->negated, -ip);
    set_jump(a, code + holes->jump, *slot);
    add_link(a, code + holes->link, ip);
    set(a, a->landings, ip, offset);
    if (!a->failed)
        __atomic_store_n(slot, offset, __ATOMIC_RELEASE);
}

bool is_translated(struct assembler *a, uint64_t ip)
{
    return get(a, a->blocks, ip);
}

void publish_block(struct assembler *a, uint32_t offset)
{
    if (a->failed)
        return;
    set(a, a->blocks, a->start, offset);
    for (uint32_t link = get(a, a->links, a->start); link;) {
        switch_on(a, a->memory + link, offset);
        memcpy(&link, a->memory + link + NEXT_LINK, sizeof link);
    }
}
