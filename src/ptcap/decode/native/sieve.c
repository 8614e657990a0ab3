/* Thins a log of transfers, so that a timeline pays in Python only for the calls that it shows.
 *
 * A call that returns where it should leaves the stack as it found it, so both of its records can
 * go. Any transfer that needs the whole stack keeps every call that is open around it.
 */
#include "output.h"

typedef struct {
    size_t index; /* of its CALL among the kept records */
    uint64_t start, return_address, caller;
} Call;

typedef struct {
    int by_time;
    unsigned long long least, least_wait, first, last;
    unsigned long long function; /* the one that is running */
    Py_buffer limits, counts;
    Buffer kept, open;
} Sieve;

static uint64_t position(const Sieve *sieve, const Record *record)
{
    return sieve->by_time ? record->time : record->instructions;
}

static uint64_t distance(uint64_t from, uint64_t to)
{
    return to > from ? to - from : 0;
}

static void keep(Sieve *sieve, Record record)
{
    *(Record *)buffer_add(&sieve->kept, sizeof record) = record;
}

static void open_call(Sieve *sieve, Record call, uint64_t caller)
{
    APPEND(&sieve->open, Call, LENGTH(&sieve->kept, Record), position(sieve, &call), call.other,
           caller);
    keep(sieve, call);
}

static void count(Sieve *sieve, uint64_t length)
{
    const uint64_t *limits = sieve->limits.buf;
    size_t class = 0, classes = sieve->counts.len / sizeof(uint64_t);

    while (class + 1 < classes && length >= limits[class + 1])
        class++;
    ((uint64_t *)sieve->counts.buf)[class]++;
}

static void close_call(Sieve *sieve, Call call, Record end)
{
    uint64_t stop = position(sieve, &end), length = distance(call.start, stop);
    bool inside = stop >= sieve->first && call.start <= sieve->last;

    sieve->open.size -= sizeof call;
    if (call.index + 1 < LENGTH(&sieve->kept, Record) || (inside && length >= sieve->least)) {
        end.kind = RECORD_RETURN;
        end.address = call.return_address;
        end.subject = call.caller;
        keep(sieve, end);
        return;
    }
    sieve->kept.size = call.index * sizeof(Record);
    if (inside)
        count(sieve, length);
}

/* Whether the thread comes straight back from the kernel, to where it was. */
static bool is_brief_pause(const Sieve *sieve, const Record *stop, const Record *next)
{
    if (next->kind != RECORD_RESUME || next->address != stop->address ||
        next->subject != sieve->function)
        return false;
    if (sieve->by_time)
        return distance(stop->time, next->time) < sieve->least_wait;
    return stop->detail || distance(next->other, next->time) < sieve->least_wait;
}

/* Stops after a RESUME, whose wait may move the window. Returns how many records it took. */
static size_t sift(Sieve *sieve, const Record *log, size_t length)
{
    for (size_t index = 0; index < length && !PyErr_Occurred(); index++) {
        Record record = log[index];
        size_t depth = LENGTH(&sieve->open, Call);
        Call top = depth ? ITEMS(&sieve->open, Call)[depth - 1] : (Call){0};

        if (record.kind == RECORD_CALL && sieve->function) {
            open_call(sieve, record, sieve->function);
        } else if (depth && record.kind == RECORD_RETURN && record.address == top.return_address &&
                   record.subject == top.caller) {
            close_call(sieve, top, record);
        } else if (depth && record.kind == RECORD_JUMP && record.detail == BLOCK_ENTRY) {
            close_call(sieve, top, record);
            record.kind = RECORD_CALL;
            record.other = top.return_address;
            open_call(sieve, record, top.caller);
        } else if (record.kind == RECORD_SUSPEND && index + 1 < length &&
                   is_brief_pause(sieve, &record, &log[index + 1])) {
            index++;
            continue;
        } else {
            sieve->open.size = 0;
            keep(sieve, record);
            if (record.kind == RECORD_RESUME)
                return index + 1;
        }
        sieve->function = record.kind < RECORD_SUSPEND ? record.subject : 0;
    }
    return length;
}

static PyObject *sift_calls(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Sieve sieve = {0};
    PyObject *result = NULL;
    Py_buffer log;

    if (!PyArg_ParseTuple(arguments, "y*KpKK(KK)y*w*", &log, &sieve.function, &sieve.by_time,
                          &sieve.least, &sieve.least_wait, &sieve.first, &sieve.last, &sieve.limits,
                          &sieve.counts))
        return NULL;
    if (sieve.counts.len < (Py_ssize_t)sizeof(uint64_t) || sieve.counts.len != sieve.limits.len) {
        PyErr_SetString(PyExc_ValueError, "each limit needs one count");
    } else {
        size_t taken = sift(&sieve, log.buf, log.len / sizeof(Record)) * sizeof(Record);
        if (!PyErr_Occurred())
            result = Py_BuildValue("Nn", buffer_take(&sieve.kept), (Py_ssize_t)taken);
    }
    buffer_free(&sieve.kept);
    buffer_free(&sieve.open);
    PyBuffer_Release(&log);
    PyBuffer_Release(&sieve.limits);
    PyBuffer_Release(&sieve.counts);
    return result;
}

PyMethodDef SIEVE_FUNCTIONS[] = {
    {"sift_calls", sift_calls, METH_VARARGS, NULL},
    {0},
};
