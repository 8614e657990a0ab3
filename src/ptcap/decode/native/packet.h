/* Bytes to packets, as the Intel SDM, volume 3, "Trace Packets and Data Types" has them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PSB_SIZE 16
#define HEADER_TIP 0x0d /* in the low five bits */

/* clang-format off */
#define PACKET_KINDS(X) \
    X(PAD, "PAD") X(PSB, "PSB") X(PSBEND, "PSBEND") X(TNT, "TNT") X(TIP, "TIP") X(PGE, "TIP.PGE") \
    X(PGD, "TIP.PGD") X(FUP, "FUP") X(EXEC, "MODE.Exec") X(TSX, "MODE.TSX") X(PIP, "PIP") \
    X(VMCS, "VMCS") X(TSC, "TSC") X(TMA, "TMA") X(MTC, "MTC") X(CYC, "CYC") X(CBR, "CBR") \
    X(OVF, "OVF") X(STOP, "TraceStop") X(MNT, "MNT") X(PTW, "PTW") X(EXSTOP, "EXSTOP") \
    X(MWAIT, "MWAIT") X(PWRE, "PWRE") X(PWRX, "PWRX") X(BBP, "BBP") X(BIP, "BIP") X(BEP, "BEP") \
    X(CFE, "CFE") X(EVD, "EVD") X(TRIG, "TRIG") \
    X(BAD, "bad")         /* from bytes that are no packet up to the next PSB */ \
    X(SKIPPED, "skipped") /* before the first PSB, or a packet that the end cuts short */
/* clang-format on */

typedef enum {
#define X(name, text) PACKET_##name,
    PACKET_KINDS(X)
#undef X
        PACKET_END
} PacketKind;

/* Errata that make one valid stream look like another, so that the CPU must be known. The
 * others leave packets that have no other reading, and are worked around on every CPU. */
enum {
    ERRATUM_BDM64 = 1,
    ERRATUM_SKD007 = 2,
    ERRATUM_SKD022 = 4,
    ERRATUM_SKL014 = 8,
    ERRATUM_SKZ84 = 16,
};

typedef struct {
    uint64_t offset, size;
    uint64_t value; /* the payload; for TIP and its kin, the whole address */
    uint32_t kind;
    uint32_t detail; /* TNT: bits. TIP and its kin: IPBytes. PTW, EXSTOP, BEP: the IP flag.
                        BIP: the item. EVD: the type. */
} Packet;

typedef struct {
    const uint8_t *start, *at, *end;
    uint64_t last_ip;
    unsigned item_size; /* of the BIP packets that may follow, which look like TNT elsewhere */
    unsigned errata;
    bool synchronized;
} PacketReader;

static inline bool is_short_tnt(uint8_t header)
{
    return !(header & 1) && header > 2;
}

/* Of a TIP or one of its kin, or 0 if its form is reserved. */
static inline unsigned address_size(uint8_t header)
{
    static const uint8_t SIZES[8] = {1, 3, 5, 7, 7, 0, 9, 0};
    return SIZES[header >> 5];
}

/* The address in such a packet, which must have one. Excess bytes of `payload` are ignored. */
static inline uint64_t expand_address(uint8_t header, uint64_t payload, uint64_t last_ip)
{
    static const uint64_t KEPT[8] = {[1] = ~0ull << 16, [2] = ~0ull << 32, [4] = ~0ull << 48};
    unsigned form = header >> 5;

    if (form == 3)
        return (int64_t)(payload << 16) >> 16;
    return (payload & ~KEPT[form]) | (last_ip & KEPT[form]);
}

/* Whether the pattern of a PSB runs across the end of the packet before `after`. */
static inline bool may_hold_psb(const uint8_t *after)
{
    return (after[-1] ^ *after) == 0x80 && (*after & 0x7f) == 2;
}

void packet_reader_init(PacketReader *reader, const void *data, size_t size, unsigned errata);
void packet_next(PacketReader *reader, Packet *packet);
