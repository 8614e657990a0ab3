/*
 * A model of the Intel PT PMU, loaded with LD_PRELOAD. See ../README.md.
 *
 * An intel_pt event is opened as a real software counter, so the kernel still decides when and
 * on which CPU it runs, and still writes the side-band. The caller is handed a shadow of the
 * kernel's ring. A pump copies the kernel's records into it, adds those that the PT driver would
 * add, and fills the AUX area from a file.
 */
#pragma once
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;

#define PAGE 4096UL
#define TICK_NS 1000000L
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define STORE(x, v) __atomic_store_n(&(x), (v), __ATOMIC_RELEASE)
#define HOOK __attribute__((visibility("default")))

struct ring {
    struct ring *next;
    struct perf_event_mmap_page *real; /* the kernel's */
    struct perf_event_mmap_page *page; /* the caller's */
    u64 size;                          /* of either data area */
    u64 real_head;                     /* the kernel's records are copied up to here */
    u64 head;                          /* the caller's are written up to here */
    int cpu;
    bool wake; /* the next poll() returns */

    u8 *aux, *aux_user; /* two views of one AUX area */
    void *aux_charge;   /* see map_aux() */
    u64 aux_size, aux_head, watermark;
    bool overwrite; /* mapped read-only, for snapshots */
    bool stopped;   /* truncated, and not enabled since */

    int trace_fd;
    u64 ran_ns;  /* how long the hardware would have been tracing */
    u64 due;     /* how much trace that makes */
    u64 taken;   /* how much has been read from the file */
    u64 dropped; /* how much of that was lost */
    bool marked; /* the whole file has been taken once */
};

/* The ranges of an event that are given by address. */
struct filter {
    int count;
    u64 start[4], size[4];
};

struct event {
    struct event *next;
    struct perf_event_attr attr; /* as the caller gave it */
    int fd, pid, tid, cpu;
    bool pt;
    u64 id, ran_ns;
    struct ring *ring;
    struct filter filter;
    int *stepper; /* set it to -1 to have the stepper let go */
};

/* plumbing.c */

extern struct settings {
    char pmu[PATH_MAX], trace[PATH_MAX], state[PATH_MAX];
    long type, rate, loop, lossy, no_tsc, before_6_12, before_5_13, executes, open_errno;
} settings;

/* RAW(name, ...) is a system call that goes through none of the hooks. */
long raw_syscall(long number, long a, long b, long c, long d, long e, long f);
#define RAW6(n, a, b, c, d, e, f, ...) \
    raw_syscall(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define RAW(name, ...) RAW6(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)

/* LOCKED holds the rig's one lock until the end of the block. */
extern pthread_mutex_t mutex;
sigset_t lock(void);
void unlock(sigset_t *mask);
#define LOCKED sigset_t held __attribute__((cleanup(unlock), unused)) = lock()

long fail(int error);
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
long file_number(const char *folder, const char *name, const char *key, int base);

/* driver.c */

bool config_valid(u64 config);
int filter_error(struct event *event, const char *filter);

/* clock.c */

extern struct conversion {
    u64 zero;
    u32 mult, shift;
} tsc;
void calibrate(void);
u64 tsc_to_ns(u64 cycles);

/* packets.c */

#define LONGEST_PACKET 16
u64 read_packets(int fd, u64 at, u8 *buffer, u64 limit, u64 file_size);

/* stepper.c */

bool is_stepped(const struct event *event);
void start_stepping(struct event *event);

/* pump.c */

void start_pump(void);
void wake_pump(void);
void pump(void);
void on_enable(struct event *event);
void on_disable(struct event *event);

/* events.c */

extern struct event *events;
extern struct ring *rings;
bool active(void);
struct event *find_event(int fd);
long open_event(const struct perf_event_attr *user, int tid, int cpu, int group, long flags);
void forget_event(int fd);
void forget_everything(void);
struct perf_event_mmap_page *private_ring(u64 size, bool comm);
long map_data(struct event *event, u64 length, int prot, int flags);
long map_aux(struct event *event, u64 length, int prot, u64 offset);
void unmap(void *address);
