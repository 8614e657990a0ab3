#include "clock.h"

#define TSC_PERIOD (1ull << 56)

static uint64_t widen(uint64_t tsc, uint64_t reference)
{
    uint64_t ahead = (tsc - reference) % TSC_PERIOD, behind = TSC_PERIOD - ahead;
    if (!reference)
        return tsc;
    return ahead < TSC_PERIOD / 2 || behind > reference ? reference + ahead : reference - behind;
}

static void set_time(Clock *clock, uint64_t tsc)
{
    clock->tsc = clock->cycle_origin = tsc;
    clock->cycles = 0;
}

static void follow_crystal(Clock *clock, uint32_t payload)
{
    const ClockSettings *settings = &clock->settings;
    uint32_t crystal = payload << settings->mtc_shift, mask = (0x100u << settings->mtc_shift) - 1;

    if (!clock->crystal_mask || !settings->crystal_denominator)
        return;
    clock->crystal_ticks += (crystal - clock->crystal) & clock->crystal_mask & mask;
    clock->crystal = crystal;
    clock->crystal_mask = mask;
    set_time(clock, clock->crystal_origin + clock->crystal_ticks * settings->crystal_numerator /
                                                settings->crystal_denominator);
}

void clock_update(Clock *clock, const Packet *packet)
{
    switch (packet->kind) {
    case PACKET_TSC:
        clock->earlier = clock->now;
        set_time(clock, widen(packet->value, clock->settings.reference));
        clock->crystal_mask = 0; /* an MTC means nothing until the TMA */
        break;
    case PACKET_TMA:
        if (!clock->tsc || packet->size != 7) /* longer when corrupt */
            break;
        clock->crystal_origin = clock->cycle_origin - (packet->value >> 24);
        clock->crystal_ticks = 0;
        clock->crystal = packet->value & 0xffff;
        clock->crystal_mask = 0xffff;
        break;
    case PACKET_MTC:
        follow_crystal(clock, packet->value);
        break;
    case PACKET_CYC:
        if (!clock->tsc || !clock->core_ratio)
            break;
        clock->cycles += packet->value;
        clock->tsc =
            clock->cycle_origin + clock->cycles * clock->settings.nominal_ratio / clock->core_ratio;
        break;
    case PACKET_CBR:
        set_time(clock, clock->tsc);
        clock->core_ratio = packet->value & 0xff;
        break;
    }
    if (clock->tsc > clock->now)
        clock->now = clock->tsc;
}
