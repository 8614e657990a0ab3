#include "event.h"

enum { EXEC_LONG = 1, EXEC_DEFAULT_32 = 2, TSX_ABORT = 2, IP_FLAG = 0x80 };

void event_reader_init(EventReader *reader, const void *data, size_t size, unsigned errata)
{
    *reader = (EventReader){.word_bits = 64, .next_word_bits = 64};
    packet_reader_init(&reader->packets, data, size, errata);
}

static bool is_timing(unsigned kind)
{
    return kind >= PACKET_TSC && kind <= PACKET_CBR;
}

/* The next packet that is not about time. */
static inline void next_packet(EventReader *reader, Packet *packet)
{
    for (;;) {
        packet_next(&reader->packets, packet);
        if (is_timing(packet->kind))
            clock_update(&reader->clock, packet);
        else if (packet->kind != PACKET_PAD && packet->kind != PACKET_MNT)
            return;
    }
}

static void set_address(Event *event, const Packet *packet)
{
    event->has_ip = packet->detail;
    event->ip = packet->value;
}

static void set_mode(EventReader *reader, const Packet *packet)
{
    reader->next_word_bits = packet->value & EXEC_LONG         ? 64
                             : packet->value & EXEC_DEFAULT_32 ? 32
                                                               : 16;
}

/* Take the address of a FUP, if that is what comes next. */
static void take_fup(EventReader *reader, Event *event)
{
    EventReader ahead = *reader;
    Packet packet;

    next_packet(&ahead, &packet);
    if (packet.kind == PACKET_FUP) {
        set_address(event, &packet);
        *reader = ahead;
    }
}

static EventKind read_overflow(EventReader *reader, Event *event)
{
    event->has_ip = false;
    reader->clock.in_psb = false;
    clock_lose_cycles(&reader->clock);
    take_fup(reader, event); /* where it resolved, if tracing was on by then */
    return EVENT_OVERFLOW;
}

static EventKind read_psb(EventReader *reader, Event *event)
{
    for (Packet packet;;) {
        next_packet(reader, &packet);
        switch (packet.kind) {
        case PACKET_FUP:
            set_address(event, &packet);
            break;
        case PACKET_EXEC:
            set_mode(reader, &packet);
            break;
        case PACKET_PSBEND:
            reader->word_bits = reader->next_word_bits;
            return EVENT_SYNC;
        case PACKET_OVF:
            return read_overflow(reader, event);
        case PACKET_END:
            return EVENT_END;
        case PACKET_PSB: /* the first was cut short, and this one is read again */
            reader->packets.at -= packet.size;
            return EVENT_BAD;
        case PACKET_TNT:
        case PACKET_TIP:
        case PACKET_PGE:
        case PACKET_PGD:
        case PACKET_BAD:
            reader->packets.synchronized = false;
            return EVENT_BAD;
        }
    }
}

static inline EventKind read_event(EventReader *reader, Event *event)
{
    EventKind fup_means = EVENT_INTERRUPT; /* unless a packet before it claims the FUP */

    for (Packet packet;;) {
        next_packet(reader, &packet);
        event->offset = packet.offset;
        switch (packet.kind) {
        case PACKET_TNT:
            event->count = packet.detail;
            event->value = packet.value;
            return EVENT_BITS;
        case PACKET_TIP:
        case PACKET_PGE:
            set_address(event, &packet);
            reader->word_bits = reader->next_word_bits;
            return packet.kind == PACKET_TIP ? EVENT_TARGET : EVENT_ENABLE;
        case PACKET_PGD:
            set_address(event, &packet);
            return EVENT_DISABLE;
        case PACKET_FUP:
            set_address(event, &packet);
            if (fup_means == EVENT_PASS) /* after an overflow, the mode may be another */
                reader->word_bits = reader->next_word_bits;
            return fup_means;
        case PACKET_PSB: {
            reader->clock.in_psb = true;
            EventKind kind = read_psb(reader, event);
            reader->clock.in_psb = false;
            return kind;
        }
        case PACKET_OVF:
            return read_overflow(reader, event);
        case PACKET_PTW:
            event->count = packet.size - 2;
            event->value = packet.value;
            if (packet.detail)
                take_fup(reader, event);
            return EVENT_PTWRITE;
        case PACKET_EXEC: /* with a FUP, it reports a change to the interrupt flag */
            set_mode(reader, &packet);
            fup_means = EVENT_PASS;
            break;
        case PACKET_TSX:
            fup_means = packet.value & TSX_ABORT ? EVENT_ABORT : EVENT_PASS;
            break;
        case PACKET_EXSTOP:
        case PACKET_BEP:
            fup_means = packet.detail ? EVENT_PASS : fup_means;
            break;
        case PACKET_CFE:
        case PACKET_TRIG:
            fup_means = packet.value & IP_FLAG ? EVENT_PASS : fup_means;
            break;
        case PACKET_PIP:
            if (fup_means == EVENT_INTERRUPT)
                return EVENT_PAGING;
            break;
        case PACKET_BAD:
            clock_lose_cycles(&reader->clock);
            return EVENT_BAD;
        case PACKET_END:
            return EVENT_END;
        }
    }
}

void event_next(EventReader *reader, Event *event)
{
    event->has_ip = false;
    event->kind = read_event(reader, event);
}
