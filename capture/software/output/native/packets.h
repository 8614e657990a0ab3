/* Writes single packets. Formats: Intel SDM volume 3, "Trace Packets and Data Types". */
#pragma once

#include "encoder.h"

#include <string.h>

enum { PAD = 0x00, TIP_PGD = 0x01, TIP = 0x0d, TIP_PGE = 0x11, TSC = 0x19, FUP = 0x1d };
enum { IP_FULL = 6 }; /* the forms 1 to 3 hold the low 2, 4 and 6 bytes */

#define MODE_EXEC_64 0x0199
#define PSB_HALF 0x8202820282028202
#define PSBEND 0x2302

#define HOT static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Writes the low `size` bytes of `value`. There is always room for all eight. */
HOT void put(struct state *s, uint64_t value, unsigned size)
{
    memcpy(s->out, &value, sizeof value);
    s->out += size;
}

/* Writes the oldest outcomes in so many full TNT packets. There must be enough. */
HOT void put_full_tnts(struct state *s, unsigned packets)
{
    unsigned left = 63 - __builtin_clzll(s->tnt);

    for (; packets; packets--) {
        left -= 6;
        *s->out++ = 0x80 | (s->tnt >> left & 0x3f) << 1;
    }
    s->tnt = 1ull << left | (s->tnt & ((1ull << left) - 1));
}

HOT void put_tnt(struct state *s)
{
    while (UNLIKELY(s->tnt >= 1 << 7))
        put_full_tnts(s, 1);
    *s->out = s->tnt << 1;
    s->out += s->tnt > NO_OUTCOMES;
    s->tnt = NO_OUTCOMES;
}

HOT void put_address(struct state *s, unsigned opcode)
{
    uint64_t changed = s->ip ^ s->last_ip;

    if (changed <= UINT16_MAX) {
        put(s, s->ip << 8 | 1 << 5 | opcode, 3);
    } else if (changed <= UINT32_MAX) {
        put(s, s->ip << 8 | 2 << 5 | opcode, 5);
    } else if ((uint64_t)((int64_t)(s->ip << 16) >> 16) == s->ip) {
        put(s, s->ip << 8 | 3 << 5 | opcode, 7);
    } else {
        put(s, IP_FULL << 5 | opcode, 1);
        put(s, s->ip, 8);
    }
    s->last_ip = s->ip;
}

HOT void put_ip(struct state *s, unsigned opcode)
{
    put_tnt(s);
    put_address(s, opcode);
}
