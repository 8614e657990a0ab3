/* A growing array and a hash table.
 *
 * When memory runs out they raise MemoryError and hand out harmless scratch space. The loops
 * that use them look for a Python exception once per event, in place of a check at each call.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define LARGEST_ITEM 128
#define ALWAYS_INLINE inline __attribute__((always_inline))

typedef struct {
    char *data;
    size_t size, capacity; /* in bytes */
} Buffer;

void *buffer_grow(Buffer *buffer, size_t size);
void buffer_append(Buffer *buffer, const void *data, size_t size);
/* Hand the contents over as bytes, and start again. */
PyObject *buffer_take(Buffer *buffer);
void buffer_free(Buffer *buffer);

static inline void *buffer_add(Buffer *buffer, size_t size)
{
    if (buffer->capacity - buffer->size < size)
        return buffer_grow(buffer, size);
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

#define APPEND(buffer, Type, ...) (*(Type *)buffer_add(buffer, sizeof(Type)) = (Type){__VA_ARGS__})
#define ITEMS(buffer, Type) ((Type *)(buffer)->data)
#define LENGTH(buffer, Type) ((buffer)->size / sizeof(Type))

typedef struct {
    uint64_t first, second; /* the key; `first` is 0 in a free entry, and never in a key */
    uint64_t value;
} Entry;

typedef struct {
    Entry *entries;
    size_t capacity, used;
} Table;

uint64_t *table_insert(Table *table, uint64_t first, uint64_t second);
void table_clear(Table *table);
void table_free(Table *table);

static inline Entry *table_probe(const Table *table, uint64_t first, uint64_t second)
{
    uint64_t mixed = (first * 0x9e3779b97f4a7c15 ^ second) * 0xbf58476d1ce4e5b9;
    for (size_t index = mixed >> 32;; index++) {
        Entry *entry = &table->entries[index & (table->capacity - 1)];
        if (!entry->first || (entry->first == first && entry->second == second))
            return entry;
    }
}

/* The value for a key, which starts as 0. The pointer lasts until the next new key. */
static inline uint64_t *table_at(Table *table, uint64_t first, uint64_t second)
{
    Entry *entry = table->capacity ? table_probe(table, first, second) : NULL;
    return entry && entry->first ? &entry->value : table_insert(table, first, second);
}

#define FOR_EACH_ENTRY(entry, table)                                                             \
    for (Entry *entry = (table)->entries; entry && entry < (table)->entries + (table)->capacity; \
         entry++)                                                                                \
        if (entry->first)
