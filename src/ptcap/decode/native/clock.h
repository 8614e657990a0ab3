/* The time stamp counter, estimated from TSC, TMA, MTC, CYC and CBR packets.
 *
 * TSC gives the time, TMA ties it to the crystal clock, each MTC moves on by crystal ticks, and
 * CYC adds core cycles in between. Cycles are scaled by CBR and never calibrated against
 * earlier packets, so every PSB starts afresh, and a dropped CYC (SKL168) cannot skew the rest.
 */
#pragma once

#include "packet.h"

typedef struct {
    uint64_t reference; /* any nearby TSC value, for the eight bits that packets leave out */
    unsigned mtc_shift, crystal_numerator, crystal_denominator, nominal_ratio;
} ClockSettings;

typedef struct {
    ClockSettings settings;
    uint64_t now;     /* never runs backwards; 0 until the first TSC */
    uint64_t earlier; /* what `now` was before the last TSC */
    uint64_t tsc, cycle_origin, cycles;
    uint64_t crystal_origin, crystal_ticks;
    uint32_t crystal, crystal_mask; /* its last known bits, and which of them are known */
    unsigned core_ratio;
} Clock;

void clock_update(Clock *clock, const Packet *packet);
