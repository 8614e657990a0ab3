/* Packets to events: what the control flow must be matched with, one thing at a time. */
#pragma once

#include "clock.h"

typedef enum {
    EVENT_BITS,      /* outcomes of conditional branches and returns */
    EVENT_TARGET,    /* where an indirect branch or an interrupt went */
    EVENT_ENABLE,    /* tracing goes on from `ip` */
    EVENT_DISABLE,   /* tracing stops, on the way to `ip` if there is one */
    EVENT_INTERRUPT, /* something happened before `ip` ran; TARGET or DISABLE says what */
    EVENT_ABORT,     /* the same, for a transaction that is rolled back */
    EVENT_PASS,      /* execution came to `ip` and carried on */
    EVENT_PAGING,    /* CR3 was written */
    EVENT_SYNC,      /* a PSB+, with `ip` if tracing is on */
    EVENT_PTWRITE,
    EVENT_OVERFLOW,
    EVENT_BAD,
    EVENT_END,
} EventKind;

typedef struct {
    EventKind kind;
    bool has_ip;
    unsigned count; /* bits, or bytes that PTWRITE wrote */
    uint64_t ip, value, offset;
} Event;

typedef struct {
    PacketReader packets;
    Clock clock;
    unsigned word_bits; /* the mode of the code at the last address given: 16, 32 or 64 */
    unsigned next_word_bits;
} EventReader;

void event_reader_init(EventReader *reader, const void *data, size_t size, unsigned errata);
void event_next(EventReader *reader, Event *event);
