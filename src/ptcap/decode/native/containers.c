#include "containers.h"

static void *out_of_memory(void)
{
    static uint64_t scratch[LARGEST_ITEM / sizeof(uint64_t)];
    PyErr_NoMemory();
    return memset(scratch, 0, sizeof scratch);
}

void *buffer_grow(Buffer *buffer, size_t size)
{
    size_t capacity = 2 * buffer->capacity + 2 * Py_MAX(size, LARGEST_ITEM);
    char *data = realloc(buffer->data, capacity);
    if (!data)
        return out_of_memory();
    buffer->data = data;
    buffer->capacity = capacity;
    return buffer_add(buffer, size);
}

void buffer_append(Buffer *buffer, const void *data, size_t size)
{
    size_t before = buffer->size;
    void *place = size ? buffer_add(buffer, size) : NULL;

    if (buffer->size > before)
        memcpy(place, data, size);
}

PyObject *buffer_take(Buffer *buffer)
{
    PyObject *bytes = PyBytes_FromStringAndSize(buffer->data, buffer->size);
    buffer->size = 0;
    return bytes;
}

void buffer_free(Buffer *buffer)
{
    free(buffer->data);
    *buffer = (Buffer){0};
}

uint64_t *table_insert(Table *table, uint64_t first, uint64_t second)
{
    if (2 * table->used >= table->capacity) {
        Table larger = {.capacity = table->capacity ? 2 * table->capacity : 16,
                        .used = table->used};
        if (!(larger.entries = calloc(larger.capacity, sizeof(Entry))))
            return out_of_memory();
        FOR_EACH_ENTRY(entry, table)
        *table_probe(&larger, entry->first, entry->second) = *entry;
        free(table->entries);
        *table = larger;
    }
    Entry *entry = table_probe(table, first, second);
    *entry = (Entry){first, second, 0};
    table->used++;
    return &entry->value;
}

/* A small table keeps its memory. */
void table_clear(Table *table)
{
    if (table->capacity > 64)
        table_free(table);
    else if (table->used)
        memset(table->entries, 0, table->capacity * sizeof(Entry));
    table->used = 0;
}

void table_free(Table *table)
{
    free(table->entries);
    *table = (Table){0};
}
