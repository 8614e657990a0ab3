#include "values.h"

#include <stdbool.h>
#include <stdint.h>

#define FIRST_RESULT 254
#define SAME_FRAME 1

struct __attribute__((packed)) head {
    uint64_t key;
    uint8_t flags;
    uint16_t size; /* without the key */
    uint8_t id;
    uint32_t frame;
};

/* Reads the record at `*at` and moves past it. False unless a whole one is there. */
static bool take(const Py_buffer *records, size_t *at, struct head *head)
{
    if (*at > (size_t)records->len || records->len - *at < sizeof *head)
        return false;
    memcpy(head, (const uint8_t *)records->buf + *at, sizeof *head);
    size_t size = sizeof head->key + head->size;

    if (size < sizeof *head || size > records->len - *at)
        return false;
    *at += size;
    return true;
}

/* Fills `pairs`, which has room for `most`, and returns how many there are. */
static size_t gather(const Py_buffer *records, unsigned id, uint64_t *pairs, size_t most)
{
    size_t count = 0;
    struct head head;

    for (size_t at = 0, next = 0; take(records, &next, &head); at = next) {
        if (head.id == id && count < most) {
            pairs[2 * count] = head.key;
            pairs[2 * count + 1] = at;
        }
        count += head.id == id;
    }
    return count;
}

PyObject *index_values(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer records;
    unsigned id;

    if (!PyArg_ParseTuple(args, "y*I", &records, &id))
        return NULL;
    size_t count = gather(&records, id, NULL, 0);
    PyObject *pairs = PyBytes_FromStringAndSize(NULL, count * 2 * sizeof(uint64_t));

    if (pairs && count)
        gather(&records, id, (uint64_t *)PyBytes_AS_STRING(pairs), count);
    PyBuffer_Release(&records);
    return pairs;
}

static Py_ssize_t result_of(const Py_buffer *records, size_t next)
{
    struct head call, head;

    if (!take(records, &next, &call))
        return -1;
    for (size_t at = next; take(records, &next, &head); at = next) {
        if (head.frame == call.frame && head.id >= FIRST_RESULT)
            return at;
        if (head.frame == call.frame && !(head.flags & SAME_FRAME))
            break;
    }
    return -1;
}

PyObject *find_result(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer records;
    Py_ssize_t at;

    if (!PyArg_ParseTuple(args, "y*n", &records, &at))
        return NULL;
    at = result_of(&records, at);
    PyBuffer_Release(&records);
    return PyLong_FromSsize_t(at);
}
