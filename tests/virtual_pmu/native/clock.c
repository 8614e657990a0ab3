/* The conversion from the TSC to perf's time. */
#include "rig.h"

#include <sys/prctl.h>
#include <x86intrin.h>

struct conversion tsc;

struct moment {
    u64 cycles, ns;
};

u64 tsc_to_ns(u64 cycles)
{
    return tsc.zero + (u64)((unsigned __int128)cycles * tsc.mult >> tsc.shift);
}

/* Renaming this thread makes the kernel write a record with perf's time, between two TSC reads. */
static struct moment read_both_clocks(struct perf_event_mmap_page *page)
{
    struct moment moment = {0};
    u64 quickest = UINT64_MAX;
    char name[16];

    prctl(PR_GET_NAME, name);
    for (int attempt = 0; attempt < 32; attempt++) {
        u64 before = __rdtsc(), took;

        prctl(PR_SET_NAME, name);
        if ((took = __rdtsc() - before) < quickest) {
            quickest = took;
            moment.cycles = before + took / 2;
            memcpy(&moment.ns, (u8 *)page + PAGE + LOAD(page->data_head) - 8, 8);
        }
    }
    return moment;
}

/* Takes the kernel's conversion, or measures one: most virtual machines publish none. */
void calibrate(void)
{
    struct perf_event_mmap_page *page = private_ring(PAGE, true);

    if (!page)
        return;
    if (page->cap_user_time_zero) {
        tsc = (struct conversion){page->time_zero, page->time_mult, page->time_shift};
    } else {
        struct moment first = read_both_clocks(page), second;

        usleep(20000);
        second = read_both_clocks(page);
        tsc.shift = 31;
        tsc.mult = ((unsigned __int128)(second.ns - first.ns) << tsc.shift) /
                   (second.cycles - first.cycles);
        tsc.zero = 0;
        tsc.zero = second.ns - tsc_to_ns(second.cycles);
    }
    RAW(munmap, page, 2 * PAGE);
}
