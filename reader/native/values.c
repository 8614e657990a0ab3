#include "values.h"
#include "packed_values.h"

#include <stdbool.h>
#include <stdint.h>

#define FIRST_RESULT 254
#define SAME_FRAME 1

enum { NO_RESULT = -1, NOT_YET = -2 };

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

static Py_ssize_t result_of(const Py_buffer *records, size_t next, uint32_t frame)
{
    struct head head;

    for (size_t at = next; take(records, &next, &head); at = next) {
        if (head.frame == frame && head.id >= FIRST_RESULT)
            return at;
        if (head.frame == frame && !(head.flags & SAME_FRAME))
            return NO_RESULT;
    }
    return NOT_YET;
}

PyObject *find_result(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer records;
    Py_ssize_t at;
    unsigned frame;

    if (!PyArg_ParseTuple(args, "y*nI", &records, &at, &frame))
        return NULL;
    at = result_of(&records, at, frame);
    PyBuffer_Release(&records);
    return PyLong_FromSsize_t(at);
}

struct packed {
    const uint8_t *at, *end;
    unsigned sizes; /* the halves of a byte that are yet to be used, below a stop bit */
    bool is_damaged;
};

static uint64_t take_short(struct packed *in)
{
    uint64_t word = 0;

    if (in->sizes <= 1 && in->at < in->end)
        in->sizes = 0x100 | *in->at++;
    size_t size = in->sizes & 15;

    if ((in->is_damaged |= in->sizes <= 1 || size > 8 || size > (size_t)(in->end - in->at)))
        return 0;
    in->sizes >>= 4;
    for (size_t index = 0; index < size; index++)
        word |= (uint64_t)*in->at++ << 8 * index;
    return word;
}

/* Returns the size of the records that count. What is damaged ends them. */
static size_t unpack(struct packed in, uint64_t key, int64_t least, uint8_t *out, size_t room)
{
    struct models models = {0};
    size_t used = 0;

    while (in.at < in.end) {
        uint64_t *model = models.words[*in.at++ % MODELS];

        in.sizes = 0;
        key += take_short(&in);
        size_t size = (model[0] ^= take_short(&in)) >> 8 & 0xffff;

        if (size < 8 || sizeof key + size > room - used)
            break;
        memcpy(out + used, &key, sizeof key);
        for (size_t at = 0; at < size; at += 8) {
            uint64_t word = model[at / 8 % MODEL_WORDS] ^= at ? take_short(&in) : 0;
            memcpy(out + used + sizeof key + at, &word, Py_MIN(size - at, 8));
        }
        if (in.is_damaged)
            break;
        used += (int64_t)key >= least ? sizeof key + size : 0;
    }
    return used;
}

PyObject *unpack_values(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer block;
    unsigned plain_size;
    long long base, least;

    if (!PyArg_ParseTuple(args, "y*ILL", &block, &plain_size, &base, &least))
        return NULL;
    struct packed in = {block.buf, (const uint8_t *)block.buf + block.len, 0, false};
    size_t room = Py_MIN(plain_size, 16 * (size_t)block.len); /* a byte gives two words at most */
    PyObject *records = PyBytes_FromStringAndSize(NULL, room);

    if (records)
        _PyBytes_Resize(&records,
                        unpack(in, base, least, (uint8_t *)PyBytes_AS_STRING(records), room));
    PyBuffer_Release(&block);
    return records;
}
