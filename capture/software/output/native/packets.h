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

/* Writes the low `size` bytes of `value`. There is always room for all eight. */
HOT void put(struct state *s, uint64_t value, unsigned size)
{
    memcpy(s->out, &value, sizeof value);
    s->out += size;
}

/* Writes a short TNT packet if there are six outcomes for it. A branch here would mispredict. */
HOT void put_full_tnt(struct state *s)
{
    bool full = s->tnt_count >= 6;

    s->tnt_count -= 6 * full;
    *s->out = 0x80 | (s->tnt >> s->tnt_count & 0x3f) << 1;
    s->out += full;
}

HOT void put_tnt(struct state *s)
{
    do
        put_full_tnt(s);
    while (s->tnt_count >= 6);
    unsigned stop = 1u << s->tnt_count;

    *s->out = (stop | (s->tnt & (stop - 1))) << 1;
    s->out += s->tnt_count != 0;
    s->tnt_count = 0;
}

HOT void put_address(struct state *s, unsigned opcode)
{
    uint64_t changed = s->ip ^ s->last_ip;
    unsigned form = 1 + (changed >> 16 != 0) + (changed >> 32 != 0);

    if (form == 3 && (uint64_t)((int64_t)(s->ip << 16) >> 16) != s->ip) {
        put(s, IP_FULL << 5 | opcode, 1);
        put(s, s->ip, 8);
    } else {
        put(s, s->ip << 8 | form << 5 | opcode, 1 + 2 * form);
    }
    s->last_ip = s->ip;
}

HOT void put_ip(struct state *s, unsigned opcode)
{
    put_tnt(s);
    put_address(s, opcode);
}
