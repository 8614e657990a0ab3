#define _GNU_SOURCE
#include "packet.h"

#include <string.h>

enum {
    OPCODE_PAD = 0x00,
    OPCODE_EXTENDED = 0x02,
    OPCODE_TSC = 0x19,
    OPCODE_MTC = 0x59,
    OPCODE_MODE = 0x99,
    OPCODE_TRIG = 0xd9,
    EXTENDED_OVF = 0xf3,
    MNT_LEAF = 0x88
};

#define TMA_RESERVED 0xfe00ff0000

static const uint8_t PSB[PSB_SIZE] = {2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82,
                                      2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82};

/* By the byte that follows OPCODE_EXTENDED. The payload is what lies between header and size. */
static const struct {
    uint8_t kind, header, size;
} EXTENDED[256] = {
    [0x82] = {PACKET_PSB, 16, 16},  [0x23] = {PACKET_PSBEND, 2, 2}, [0xa3] = {PACKET_TNT, 2, 8},
    [0x43] = {PACKET_PIP, 2, 8},    [0xc8] = {PACKET_VMCS, 2, 7},   [0x73] = {PACKET_TMA, 2, 7},
    [0x03] = {PACKET_CBR, 2, 4},    [0xf3] = {PACKET_OVF, 2, 2},    [0x83] = {PACKET_STOP, 2, 2},
    [0xc3] = {PACKET_MNT, 3, 11},   [0x12] = {PACKET_PTW, 2, 6},    [0x92] = {PACKET_PTW, 2, 6},
    [0x32] = {PACKET_PTW, 2, 10},   [0xb2] = {PACKET_PTW, 2, 10},   [0x62] = {PACKET_EXSTOP, 2, 2},
    [0xe2] = {PACKET_EXSTOP, 2, 2}, [0xc2] = {PACKET_MWAIT, 2, 10}, [0x22] = {PACKET_PWRE, 2, 4},
    [0xa2] = {PACKET_PWRX, 2, 7},   [0x63] = {PACKET_BBP, 2, 3},    [0x33] = {PACKET_BEP, 2, 2},
    [0xb3] = {PACKET_BEP, 2, 2},    [0x13] = {PACKET_CFE, 2, 4},    [0x53] = {PACKET_EVD, 3, 11},
};

/* The packets that may come between the items of a block without ending it. */
static const uint64_t WITHIN_BLOCK = 1ull << PACKET_PAD | 1ull << PACKET_TSC | 1ull << PACKET_TMA |
                                     1ull << PACKET_MTC | 1ull << PACKET_CYC | 1ull << PACKET_CBR |
                                     1ull << PACKET_FUP | 1ull << PACKET_MNT |
                                     1ull << PACKET_EXSTOP | 1ull << PACKET_PWRE |
                                     1ull << PACKET_PWRX | 1ull << PACKET_BIP | 1ull << PACKET_BBP;

/* The first PSB from `at` on, or the end. A payload can end as a PSB begins, so of a longer
 * run of the pattern only whole PSBs counted from its end are taken. */
static const uint8_t *find_psb(const uint8_t *at, const uint8_t *end)
{
    const uint8_t *first = memmem(at, end - at, PSB, PSB_SIZE), *last = first;
    if (!first)
        return end;
    while (end - last >= 2 && !memcmp(last, PSB, 2))
        last += 2;
    return first + (last - first) % PSB_SIZE;
}

static bool is_pattern(const uint8_t *at, const uint8_t *end)
{
    for (size_t index = 0; at + index < end; index++)
        if (at[index] != PSB[index % 2])
            return false;
    return true;
}

static inline PacketKind take(const PacketReader *reader, Packet *packet, PacketKind kind,
                              unsigned header, unsigned size)
{
    size_t left = reader->end - reader->at;
    unsigned bytes = size - header;
    if (left < size)
        return PACKET_SKIPPED;
    packet->size = size;
    if (left >= header + 8) { /* a copy of constant size is one instruction */
        memcpy(&packet->value, reader->at + header, 8);
        packet->value &= bytes == 8 ? ~0ull : (1ull << 8 * bytes) - 1;
    } else {
        memcpy(&packet->value, reader->at + header, bytes);
    }
    return kind;
}

static inline PacketKind strip_stop_bit(Packet *packet, uint64_t bits)
{
    if (bits < 2)
        return PACKET_BAD;
    packet->detail = 63 - __builtin_clzll(bits);
    packet->value = bits ^ 1ull << packet->detail;
    return PACKET_TNT;
}

static inline PacketKind read_address(PacketReader *reader, Packet *packet, PacketKind kind)
{
    uint8_t header = *reader->at;

    packet->detail = header >> 5;
    if (!address_size(header))
        return PACKET_BAD;
    if (take(reader, packet, kind, 1, address_size(header)) != kind)
        return PACKET_SKIPPED;
    if (packet->detail)
        reader->last_ip = packet->value = expand_address(header, packet->value, reader->last_ip);
    return kind;
}

static PacketKind read_cycles(const PacketReader *reader, Packet *packet)
{
    const uint8_t *at = reader->at;
    bool more = *at & 4;

    packet->value = *at++ >> 3;
    /* SKD007: an OVF may take the place of everything after the first byte. */
    if (more && reader->errata & ERRATUM_SKD007 && reader->end - at >= 2 &&
        at[0] == OPCODE_EXTENDED && at[1] == EXTENDED_OVF) {
        packet->value = 0;
        return PACKET_CYC;
    }
    for (unsigned shift = 5; more; shift += 7) {
        if (at == reader->end)
            return PACKET_SKIPPED;
        if (shift > 57)
            return PACKET_BAD;
        more = *at & 1;
        packet->value |= (uint64_t)(*at++ >> 1) << shift;
    }
    packet->size = at - reader->at;
    return PACKET_CYC;
}

static PacketKind read_extended(PacketReader *reader, Packet *packet)
{
    const uint8_t *at = reader->at;

    if (reader->end - at < 2)
        return PACKET_SKIPPED;
    if (!EXTENDED[at[1]].size)
        return PACKET_BAD;
    PacketKind kind =
        take(reader, packet, EXTENDED[at[1]].kind, EXTENDED[at[1]].header, EXTENDED[at[1]].size);
    switch (kind) {
    case PACKET_PSB:
        reader->last_ip = 0;
        return memcmp(at, PSB, PSB_SIZE) ? PACKET_BAD : kind;
    case PACKET_OVF:
        reader->last_ip = 0;
        return kind;
    case PACKET_TNT:
        return strip_stop_bit(packet, packet->value);
    case PACKET_MNT:
        return at[2] == MNT_LEAF ? kind : PACKET_BAD;
    case PACKET_TMA:
        if (!(packet->value & TMA_RESERVED))
            return kind;
        /* SKZ84: under a hypervisor its fields may be corrupt, and a stray byte follows. */
        return reader->errata & ERRATUM_SKZ84 ? take(reader, packet, kind, 8, 8) : PACKET_BAD;
    case PACKET_PTW:
    case PACKET_EXSTOP:
    case PACKET_BEP:
        packet->detail = at[1] >> 7;
        return kind;
    case PACKET_EVD:
        packet->detail = at[2] & 0x3f;
        return kind;
    case PACKET_BBP:
        reader->item_size = packet->value & 0x80 ? 4 : 8;
        return kind;
    default:
        return kind;
    }
}

static PacketKind read_mode(const PacketReader *reader, Packet *packet)
{
    if (take(reader, packet, PACKET_EXEC, 1, 2) != PACKET_EXEC)
        return PACKET_SKIPPED;
    unsigned leaf = packet->value >> 5;
    packet->value &= 0x1f;
    return leaf == 0 ? PACKET_EXEC : leaf == 1 ? PACKET_TSX : PACKET_BAD;
}

static inline PacketKind read_packet(PacketReader *reader, Packet *packet)
{
    uint8_t header = *reader->at;

    if (reader->item_size && (header & 7) == 4) {
        packet->detail = header >> 3;
        return take(reader, packet, PACKET_BIP, 1, 1 + reader->item_size);
    }
    if (is_short_tnt(header))
        return strip_stop_bit(packet, header >> 1);
    if ((header & 3) == 3)
        return read_cycles(reader, packet);
    switch (header & 0x1f) {
    case HEADER_TIP:
        return read_address(reader, packet, PACKET_TIP);
    case 0x11:
        return read_address(reader, packet, PACKET_PGE);
    case 0x01:
        return read_address(reader, packet, PACKET_PGD);
    case 0x1d:
        return read_address(reader, packet, PACKET_FUP);
    }
    switch (header) {
    case OPCODE_PAD:
        return PACKET_PAD;
    case OPCODE_EXTENDED:
        return read_extended(reader, packet);
    case OPCODE_TSC:
        return take(reader, packet, PACKET_TSC, 1, 8);
    case OPCODE_MTC:
        return take(reader, packet, PACKET_MTC, 1, 2);
    case OPCODE_MODE:
        return read_mode(reader, packet);
    case OPCODE_TRIG: {
        bool counted = reader->end - reader->at > 1 && reader->at[1] & 0x40;
        return take(reader, packet, PACKET_TRIG, 1, counted ? 5 : 3);
    }
    }
    return PACKET_BAD;
}

/* Whether a PSB starts within the packet, which was therefore cut short. */
static __attribute__((cold)) bool holds_psb(const PacketReader *reader, const uint8_t *after)
{
    const uint8_t *end = reader->end;

    /* A run of the pattern that reaches the limit has no end to count from. */
    const uint8_t *limit = end - after > 3 * PSB_SIZE ? after + 3 * PSB_SIZE : end;
    const uint8_t *psb = find_psb(reader->at, limit);
    return reader->at < psb && psb < after && !is_pattern(psb, limit);
}

static inline bool is_cut_by_psb(const PacketReader *reader, const Packet *packet)
{
    const uint8_t *after = reader->at + packet->size;

    return after != reader->end && may_hold_psb(after) && holds_psb(reader, after);
}

void packet_reader_init(PacketReader *reader, const void *data, size_t size, unsigned errata)
{
    const uint8_t *start = data;
    *reader = (PacketReader){.start = start, .at = start, .end = start + size, .errata = errata};
}

void packet_next(PacketReader *reader, Packet *packet)
{
    *packet = (Packet){.offset = reader->at - reader->start, .size = 1, .kind = PACKET_END};
    if (reader->at == reader->end)
        return;
    if (!reader->synchronized) {
        reader->synchronized = true;
        const uint8_t *psb = find_psb(reader->at, reader->end);
        if (psb != reader->at) {
            packet->kind = PACKET_SKIPPED;
            packet->size = psb - reader->at;
            reader->at = psb;
            return;
        }
    }
    if (is_short_tnt(*reader->at) && !reader->item_size) { /* half of all, and never cut */
        packet->kind = strip_stop_bit(packet, *reader->at++ >> 1);
        return;
    }
    packet->kind = read_packet(reader, packet);
    if (packet->kind < PACKET_BAD && is_cut_by_psb(reader, packet))
        packet->kind = PACKET_BAD;
    if (packet->kind >= PACKET_BAD) {
        packet->size = find_psb(reader->at + 1, reader->end) - reader->at;
        packet->value = packet->detail = 0;
    }
    if (!(WITHIN_BLOCK >> packet->kind & 1))
        reader->item_size = 0;
    reader->at += packet->size;
}
