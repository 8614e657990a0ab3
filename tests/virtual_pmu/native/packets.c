/*
 * Cuts the trace between packets. perf pads each AUXTRACE record with zeros, which its decoder
 * would take for part of a packet that was split between two.
 */
#include "rig.h"

/* The length of the packet at `bytes`; 1 if it is unknown. */
static u64 packet_length(const u8 *bytes)
{
    static const u8 address_bytes[8] = {0, 2, 4, 6, 6, 0, 8, 0};
    static const u8 extended[256] = {
        [0x82] = 16, [0xc3] = 11, [0x53] = 11, [0xc2] = 10, [0x32] = 10, [0xb2] = 10,
        [0xa3] = 8,  [0x43] = 8,  [0xc8] = 7,  [0x73] = 7,  [0xa2] = 7,  [0x12] = 6,
        [0x92] = 6,  [0x03] = 4,  [0x22] = 4,  [0x13] = 4,  [0x63] = 3,
    };
    u8 opcode = bytes[0];
    u64 length = 1;

    if (opcode == 0x02)
        return extended[bytes[1]] ? extended[bytes[1]] : 2;
    if ((opcode & 7) == 7) { /* CYC with more bytes */
        while (length < 15 && bytes[length++] & 1)
            continue;
        return length;
    }
    if (opcode == 0x19) /* TSC */
        return 8;
    if (opcode == 0x59 || opcode == 0x99) /* MTC, MODE */
        return 2;
    if ((opcode & 15) == 0x1 || (opcode & 15) == 0xd) /* TIP, TIP.PGE, TIP.PGD, FUP */
        return 1 + address_bytes[opcode >> 5];
    return 1;
}

/* Reads up to `limit` bytes of whole packets. `buffer` has LONGEST_PACKET bytes to spare. */
u64 read_packets(int fd, u64 at, u8 *buffer, u64 limit, u64 file_size)
{
    ssize_t got = pread(fd, buffer, limit, at);
    u64 whole = 0;

    if (got <= 0)
        return 0;
    if (at + got >= file_size)
        return got;
    memset(buffer + got, 0, LONGEST_PACKET);
    for (u64 length; whole + (length = packet_length(buffer + whole)) <= (u64)got;)
        whole += length;
    return whole;
}
