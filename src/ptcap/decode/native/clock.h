/* The time stamp counter, estimated from TSC, TMA, MTC, CYC and CBR packets.
 *
 * TSC gives the time, TMA ties it to the crystal clock, each MTC moves on by crystal ticks, and
 * CYC adds core cycles in between. Cycles are scaled by CBR where there is one, so that every PSB
 * starts afresh and a dropped CYC (SKL168) cannot skew the rest. Without one, their rate is
 * measured between two MTCs, or else up to the TSC of a PSB+.
 */
#pragma once

#include "packet.h"

typedef struct {
    uint64_t reference; /* any nearby TSC value, for the eight bits that packets leave out */
    unsigned mtc_shift, crystal_numerator, crystal_denominator, nominal_ratio;
} ClockSettings;

/* A CYC counts from the CYC before it, whatever other timing packets came in between. */
typedef struct {
    uint64_t origin, count; /* the last CYC came `count` cycles after the time `origin` */
    uint64_t end_offset;    /* of its packet. One that starts there has the same time. */
    bool is_placed;         /* or else the next MTC has to stand in for it */
    uint64_t ticks, per;    /* the rate: `ticks` of the TSC pass in `per` cycles, 0 if unknown */
    bool has_ratio;         /* the rate is from a CBR */
} Cycles;

/* The cycles since a packet that gave the time. */
typedef struct {
    PacketKind from; /* TSC or MTC, or PAD for none */
    uint64_t start, cycles;
} Calibration;

typedef struct {
    ClockSettings settings;
    uint64_t now;     /* never runs backwards; 0 until the first TSC */
    uint64_t earlier; /* what `now` was before the last TSC */
    uint64_t stamp;   /* the time of the last TSC or MTC */
    uint64_t crystal_origin, crystal_ticks;
    uint32_t crystal, crystal_mask; /* its last known bits, and which of them are known */
    Cycles cycles;
    Calibration calibration;
    bool in_psb;     /* any other TSC may follow a sleep, in which no cycles were counted */
    bool was_in_psb; /* the last TSC */
} Clock;

void clock_update(Clock *clock, const Packet *packet);
void clock_lose_cycles(Clock *clock);
