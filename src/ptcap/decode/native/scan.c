/* What can be had from a trace without its code: packets, their counts, and places to cut. */
#include "containers.h"
#include "event.h"

typedef struct {
    PyObject_HEAD
    Py_buffer data;
    PacketReader reader;
} Packets;

static PyObject *packets_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    Packets *self = (Packets *)type->tp_alloc(type, 0);
    unsigned errata;

    if (self && PyArg_ParseTuple(arguments, "y*I", &self->data, &errata))
        packet_reader_init(&self->reader, self->data.buf, self->data.len, errata);
    else
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void packets_dealloc(Packets *self)
{
    PyBuffer_Release(&self->data);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *packets_next(Packets *self)
{
    Packet packet;

    packet_next(&self->reader, &packet);
    if (packet.kind == PACKET_END)
        return NULL;
    return Py_BuildValue("KKIKI", packet.offset, packet.size, packet.kind, packet.value,
                         packet.detail);
}

PyTypeObject PacketsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Packets",
    .tp_basicsize = sizeof(Packets),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = packets_new,
    .tp_dealloc = (destructor)packets_dealloc,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)packets_next,
};

static PyObject *count_packets(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    struct {
        uint64_t packets, bytes;
    } counts[PACKET_END] = {0};
    uint64_t tsc = 0;
    PacketReader reader;
    Packet packet;
    Py_buffer data;
    unsigned errata;

    if (!PyArg_ParseTuple(arguments, "y*I", &data, &errata))
        return NULL;
    packet_reader_init(&reader, data.buf, data.len, errata);
    Py_BEGIN_ALLOW_THREADS
    while (packet_next(&reader, &packet), packet.kind != PACKET_END) {
        const uint8_t *after = reader.at;
        if (packet.kind == PACKET_TNT) /* they come in crowds, which need no parsing */
            while (reader.at < reader.end && is_short_tnt(*reader.at))
                reader.at++;
        else if (packet.kind == PACKET_TSC)
            tsc = packet.value;
        counts[packet.kind].packets += 1 + (reader.at - after);
        counts[packet.kind].bytes += packet.size + (reader.at - after);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    return Py_BuildValue("y#K", counts, (Py_ssize_t)sizeof counts, tsc);
}

static PyObject *addresses_in(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Buffer found[2] = {0}; /* the targets, and the places of FUPs */
    Table seen = {0};
    PacketReader reader;
    Packet packet;
    Py_buffer data;

    if (!PyArg_ParseTuple(arguments, "y*", &data))
        return NULL;
    packet_reader_init(&reader, data.buf, data.len, 0);
    while (packet_next(&reader, &packet), packet.kind != PACKET_END) {
        bool is_fup = packet.kind == PACKET_FUP;
        bool has_address = is_fup || packet.kind == PACKET_TIP || packet.kind == PACKET_PGE;
        if (packet.kind == PACKET_TNT)
            while (reader.at < reader.end && is_short_tnt(*reader.at))
                reader.at++;
        if (!has_address || !packet.detail || !packet.value ||
            (*table_at(&seen, packet.value, is_fup))++)
            continue;
        APPEND(&found[is_fup], uint64_t, packet.value);
        if (PyErr_Occurred())
            break;
    }
    PyBuffer_Release(&data);
    table_free(&seen);
    PyObject *result = PyErr_Occurred()
                           ? NULL
                           : Py_BuildValue("NN", buffer_take(&found[0]), buffer_take(&found[1]));
    buffer_free(&found[0]);
    buffer_free(&found[1]);
    return result;
}

static PyObject *find_cut(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    uint64_t start = 0, stop = 0;
    EventReader reader;
    Event event;
    Py_buffer data;
    unsigned errata;
    int has_branches;

    if (!PyArg_ParseTuple(arguments, "y*Ip", &data, &errata, &has_branches))
        return NULL;
    event_reader_init(&reader, data.buf, data.len, errata);
    while (event_next(&reader, &event), event.kind != EVENT_END) {
        if (stop && (!has_branches || event.kind == EVENT_BITS || event.kind == EVENT_TARGET))
            break;
        bool fits = event.kind == EVENT_SYNC && (event.has_ip || !has_branches);
        start = event.offset;
        stop = fits ? reader.packets.at - reader.packets.start : 0;
    }
    PyBuffer_Release(&data);
    return event.kind == EVENT_END ? Py_NewRef(Py_None) : Py_BuildValue("KK", start, stop);
}

PyMethodDef SCAN_FUNCTIONS[] = {
    {"count_packets", count_packets, METH_VARARGS, NULL},
    {"addresses_in", addresses_in, METH_VARARGS, NULL},
    {"find_cut", find_cut, METH_VARARGS, NULL},
    {0},
};
