#include "clock.h"

#define TSC_PERIOD (1ull << 56)
#define MEASURED_PER (1 << 16)

static uint64_t widen(uint64_t tsc, uint64_t reference)
{
    uint64_t ahead = (tsc - reference) % TSC_PERIOD, behind = TSC_PERIOD - ahead;
    if (!reference)
        return tsc;
    return ahead < TSC_PERIOD / 2 || behind > reference ? reference + ahead : reference - behind;
}

static uint64_t time_of(const Cycles *cycles)
{
    return cycles->origin + (cycles->count ? cycles->count * cycles->ticks / cycles->per : 0);
}

static void count_from(Cycles *cycles, uint64_t time)
{
    cycles->origin = time;
    cycles->count = 0;
}

/* End the measurement at `stamp`, and start the next. */
static void calibrate(Clock *clock, PacketKind kind, bool is_sound)
{
    Calibration *since = &clock->calibration;

    if (clock->cycles.has_ratio || (kind == PACKET_MTC && since->from == kind && !since->cycles))
        return;
    if (is_sound && since->from == kind && since->cycles && clock->stamp > since->start) {
        count_from(&clock->cycles, time_of(&clock->cycles));
        clock->cycles.ticks = (clock->stamp - since->start) * MEASURED_PER / since->cycles;
        clock->cycles.per = MEASURED_PER;
    }
    *since = (Calibration){kind, clock->stamp, 0};
}

static void take_tsc(Clock *clock, const Packet *packet)
{
    clock->stamp = widen(packet->value, clock->settings.reference);
    /* A PSB that comes as a system call returns has the time of the return already. */
    if (!clock->was_in_psb || clock->stamp != clock->now)
        clock->earlier = clock->now;
    clock->was_in_psb = clock->in_psb;
    clock->crystal_mask = 0; /* an MTC means nothing until the TMA */
    count_from(&clock->cycles, clock->stamp);
    clock->cycles.is_placed = packet->offset == clock->cycles.end_offset;
    calibrate(clock, PACKET_TSC, clock->in_psb);
}

static void take_tma(Clock *clock, const Packet *packet)
{
    if (!clock->stamp || packet->size != 7) /* longer when corrupt */
        return;
    clock->crystal_origin = clock->stamp - (packet->value >> 24);
    clock->crystal_ticks = 0;
    clock->crystal = packet->value & 0xffff;
    clock->crystal_mask = 0xffff;
}

static void take_mtc(Clock *clock, const Packet *packet)
{
    const ClockSettings *settings = &clock->settings;
    uint32_t crystal = packet->value << settings->mtc_shift;
    uint32_t mask = (0x100u << settings->mtc_shift) - 1;
    Cycles *cycles = &clock->cycles;

    if (!clock->crystal_mask || !settings->crystal_denominator)
        return;
    clock->crystal_ticks += (crystal - clock->crystal) & clock->crystal_mask & mask;
    clock->crystal = crystal;
    clock->crystal_mask = mask;
    clock->stamp = clock->crystal_origin + clock->crystal_ticks * settings->crystal_numerator /
                                               settings->crystal_denominator;
    if (packet->offset == cycles->end_offset || !cycles->is_placed ||
        time_of(cycles) > clock->stamp)
        count_from(cycles, clock->stamp);
    cycles->is_placed = true;
    calibrate(clock, PACKET_MTC, true);
}

/* Returns its time, or 0. */
static uint64_t take_cyc(Clock *clock, const Packet *packet)
{
    Cycles *cycles = &clock->cycles;

    clock->calibration.cycles += packet->value;
    cycles->end_offset = packet->offset + packet->size;
    cycles->is_placed = clock->stamp && cycles->per;
    if (!cycles->is_placed)
        return 0;
    cycles->count += packet->value;
    uint64_t time = time_of(cycles);
    if (time < clock->stamp)
        count_from(cycles, clock->stamp);
    return time;
}

static void take_cbr(Clock *clock, const Packet *packet)
{
    Cycles *cycles = &clock->cycles;
    unsigned ratio = packet->value & 0xff;

    count_from(cycles, time_of(cycles));
    cycles->has_ratio = ratio && clock->settings.nominal_ratio;
    if (cycles->has_ratio) {
        cycles->ticks = clock->settings.nominal_ratio;
        cycles->per = ratio;
    } else if (!clock->in_psb) { /* the speed has changed, by an amount that is not known */
        cycles->per = 0;
        clock->calibration.from = PACKET_PAD;
    }
}

void clock_update(Clock *clock, const Packet *packet)
{
    uint64_t time = 0;

    switch (packet->kind) {
    case PACKET_TSC:
        take_tsc(clock, packet);
        time = clock->stamp;
        break;
    case PACKET_TMA:
        take_tma(clock, packet);
        break;
    case PACKET_MTC:
        take_mtc(clock, packet);
        time = clock->stamp;
        break;
    case PACKET_CYC:
        time = take_cyc(clock, packet);
        break;
    case PACKET_CBR:
        take_cbr(clock, packet);
        break;
    }
    if (time > clock->now)
        clock->now = time;
}

void clock_lose_cycles(Clock *clock)
{
    clock->cycles.is_placed = false;
    clock->calibration.from = PACKET_PAD;
}
