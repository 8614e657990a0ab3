/* Turns a thread's log of paths into Intel PT packets. log.py describes the log. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum path_kind { DIRECT, INDIRECT, RETURN, KERNEL, RESUME, INTERRUPT };

struct path {
    uint64_t next;   /* where the thread is afterwards, if that is known beforehand */
    uint64_t pushed; /* the return address, if the path ends in a call */
    uint64_t born;   /* the TSC from which decoders know the path's code */
    uint8_t kind;
    uint8_t branches; /* how many conditional branches it has, at most 16 */
    uint8_t taken;    /* whether the last of them is taken; the others are not */
};

struct range {
    uint64_t start, end;
};

#define RETURN_DEPTH 64 /* the hardware's, and all that libipt keeps */

/* What lasts from one piece of a thread's log to the next. */
struct encoder {
    bool timed, compress_returns, filtered;
    bool enabled;     /* whether decoders take the thread to be running: PacketEn */
    bool has_last_ip; /* whether last_ip may be used to shorten an address */
    uint64_t ip, last_ip, time;
    uint64_t tnt; /* branch outcomes not yet written, the oldest in bit tnt_count - 1 */
    unsigned tnt_count;
    int64_t until_psb; /* bytes; the next packet is a PSB once this is no longer positive */
    uint64_t returns[RETURN_DEPTH];
    unsigned return_top, return_count;
};

struct job {
    const struct path *paths;
    size_t path_count;
    const struct range *ranges; /* what a filtered encoder lets through */
    size_t range_count;
    const uint8_t *log, *log_end;
    uint8_t *packets; /* the result, for the caller to free */
    size_t size, capacity;
};

enum outcome { ENCODED, NO_MEMORY, BAD_LOG };

#define PSB_PERIOD 4096

enum outcome encode_log(struct encoder *encoder, struct job *job);
