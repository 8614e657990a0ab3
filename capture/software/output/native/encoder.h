/* Turns a thread's log into Intel PT packets. */
#pragma once

#include <stddef.h>

#include "log.h"
#include "stacks.h"
#include "values.h"

#define RETURN_DEPTH 64 /* the hardware's, and all that libipt keeps */
#define PSB_PERIOD 4096
#define NO_OUTCOMES 1
#define SPARE_CALLS 256 /* for which a job needs room */

struct range {
    uint64_t start, end;
};

/* What changes with nearly every entry. The encoder works on a copy, to keep it in registers. */
struct state {
    bool running; /* whether the thread is in user mode */
    bool enabled; /* whether decoders take it to be: PacketEn */
    uint64_t ip, last_ip;
    uint64_t tnt;         /* branch outcomes not yet written, below a stop bit, as in a packet */
    unsigned known_calls; /* the newest so many, whose returns decoders can foresee */
    uint8_t *out;
    struct call *call; /* the newest in `calls` */
};

/* What lasts from one piece of a thread's log to the next. */
struct encoder {
    bool timed, filtered;
    unsigned most_known_calls; /* 0, if returns are not compressed */
    struct state state;
    uint64_t time;
    uint64_t written;       /* bytes of packets before this job's */
    uint64_t next_psb;      /* counted the same way */
    size_t depth, capacity; /* of `calls`, between jobs */
    struct call calls[];
};

struct job {
    const struct range *ranges; /* what a filtered encoder lets through */
    size_t range_count;
    const uint8_t *log, *log_end;
    uint8_t *packets, *packets_end;
    struct pointers pointers;
    struct value_job values;
};

/*
 * Encodes until the log ends or the room for packets or calls does, and moves `log` on. Returns the
 * size of the packets, or -1 if this is no log.
 */
ptrdiff_t encode_log(struct encoder *encoder, struct job *job);
