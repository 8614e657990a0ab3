/* Going through a run of trace chunks at once. See batches.py. */

#ifndef PTCAP_BATCH_H
#define PTCAP_BATCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* struct perf_event_header */
struct header {
    uint32_t type;
    uint16_t misc;
    uint16_t size;
};

enum { TABLE_SIZE = 256, LAST_TYPE = 0xffff };
enum { RECORD_AUX = 11, RECORD_AUXTRACE = 71 };
enum { MAX_MEMBERS = 128, MAX_HEAD = 96, MAX_KEPT = 32 << 10 };

/* A chunk's bytes in the file, or the bytes of the AUX stream that an AUX record names. */
struct extent {
    uint64_t start, size;
};

/* The chunks, or the AUX records, of one buffer, each of which starts where the last one ended. */
struct group {
    struct header header;
    unsigned char head[MAX_HEAD]; /* the first chunk's record, or the last AUX record */
    uint64_t head_at;             /* in the file */
    uint64_t end;                 /* in the AUX stream, with the last chunk's padding */
    unsigned zeros;               /* that end the last chunk, and may be padding */
    size_t count;
    struct extent members[MAX_MEMBERS];
};

struct batch {
    uint64_t end; /* in the file */
    size_t group_count, kept_size;
    struct group groups[MAX_MEMBERS]; /* in the order of their first records */
    struct group *last_chunks;        /* the newest group of chunks, or else the first group */
    char kept[MAX_KEPT];              /* every record but the chunks */
};

/* The offset of the first record from `at` that is wanted, malformed or not whole. */
size_t skip(const char *records, size_t length, size_t at, const char *wanted);

/* Fill `batch` from the records between `start` and `end`. It stops before anything unusual. */
void scan_batch(struct batch *batch, int descriptor, uint64_t start, uint64_t end,
                const char *wanted, size_t time_at);

#endif
