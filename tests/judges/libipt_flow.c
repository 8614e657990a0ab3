/* Decodes one stream with libipt, applying mappings by the time of each event.
 *
 *   libipt_flow instructions|blocks|ptwrites TRACE FAMILY MODEL STEPPING
 *               MTC_PERIOD TSC_CTC_NUMERATOR TSC_CTC_DENOMINATOR NOMINAL_RATIO < CHANGES > RESULT
 *
 * CHANGES has a line "TSC ADDRESS SIZE OFFSET PATH" for each mapping, where size 0 empties the
 * address space. RESULT is the address of each instruction, with `blocks` only their number, and
 * with `ptwrites` the value, address and TSC of each PTWRITE, all as 64-bit words. Each overflow
 * is a line on standard error; an error is one too, and exits 1.
 */
#include <fcntl.h>
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct pt_image *image;
static struct pt_image_section_cache *sections;
static int wants_ptwrites;

static void fail(const char *what, int status, uint64_t offset, uint64_t ip)
{
    fprintf(stderr, "%s: %s, at offset %#" PRIx64 ", address %#" PRIx64 "\n", what,
            pt_errstr(pt_errcode(status)), offset, ip);
    exit(1);
}

static void apply_changes(uint64_t now)
{
    static uint64_t tsc, address, size, offset;
    static char path[4096];
    static int waiting;

    while (waiting || scanf("%" SCNu64 " %" SCNu64 " %" SCNu64 " %" SCNu64 " %4095[^\n]", &tsc,
                            &address, &size, &offset, path) == 5) {
        if ((waiting = tsc > now))
            return;
        int status = size ? pt_iscache_add_file(sections, path, offset, size, address)
                          : pt_image_remove_by_asid(image, NULL);
        if (size && status >= 0)
            status = pt_image_add_cached(image, sections, status, NULL);
        if (status < 0)
            fail(path, status, offset, address);
    }
}

static void note(const struct pt_event *event)
{
    if (event->type == ptev_overflow)
        fprintf(stderr, "overflow\n");
    apply_changes(event->has_tsc ? event->tsc : 0);
}

static void list_ptwrite(struct pt_insn_decoder *decoder, const struct pt_event *event)
{
    uint64_t words[3] = {event->variant.ptwrite.payload, event->variant.ptwrite.ip};

    pt_insn_time(decoder, &words[2], NULL, NULL); /* the event itself has no time */
    fwrite(words, sizeof words, 1, stdout);
}

static void list_instructions(const struct pt_config *config)
{
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    struct pt_insn instruction = {0};
    struct pt_event event;
    uint64_t offset = 0;

    pt_insn_set_image(decoder, image);
    int status = pt_insn_sync_forward(decoder);
    while (status >= 0 && (status & pts_event_pending || !(status & pts_eos))) {
        if (!(status & pts_event_pending)) {
            instruction.iclass = ptic_error; /* one that ran has a class, even with an error */
            status = pt_insn_next(decoder, &instruction, sizeof instruction);
            if ((status >= 0 || (status != -pte_eos && instruction.iclass)) && !wants_ptwrites)
                fwrite_unlocked(&instruction.ip, sizeof instruction.ip, 1, stdout);
        } else if ((status = pt_insn_event(decoder, &event, sizeof event)) >= 0) {
            note(&event);
            if (wants_ptwrites && event.type == ptev_ptwrite)
                list_ptwrite(decoder, &event);
        }
    }
    pt_insn_get_offset(decoder, &offset);
    if (status < 0 && status != -pte_eos)
        fail("libipt", status, offset, instruction.ip);
}

static void count_by_blocks(const struct pt_config *config)
{
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(config);
    struct pt_block block = {0};
    struct pt_event event;
    uint64_t offset = 0, count = 0;

    pt_blk_set_image(decoder, image);
    int status = pt_blk_sync_forward(decoder);
    while (status >= 0 && (status & pts_event_pending || !(status & pts_eos))) {
        if (!(status & pts_event_pending)) {
            status = pt_blk_next(decoder, &block, sizeof block);
            count += block.ninsn;
        } else if ((status = pt_blk_event(decoder, &event, sizeof event)) >= 0) {
            note(&event);
        }
    }
    pt_blk_get_offset(decoder, &offset);
    if (status < 0 && status != -pte_eos)
        fail("libipt", status, offset, block.ip);
    fwrite(&count, sizeof count, 1, stdout);
}

int main(int count, char **arguments)
{
    struct pt_config config;
    int file = count == 10 ? open(arguments[2], O_RDONLY) : -1;
    off_t size = lseek(file, 0, SEEK_END);

    pt_config_init(&config);
    config.begin = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (config.begin == MAP_FAILED)
        fail("cannot read the trace", -pte_invalid, 0, 0);
    config.end = config.begin + size;
    config.cpu =
        (struct pt_cpu){pcv_intel, atoi(arguments[3]), atoi(arguments[4]), atoi(arguments[5])};
    pt_cpu_errata(&config.errata, &config.cpu);
    config.mtc_freq = atoi(arguments[6]);
    config.cpuid_0x15_ebx = atoi(arguments[7]);
    config.cpuid_0x15_eax = atoi(arguments[8]);
    config.nom_freq = atoi(arguments[9]);
    wants_ptwrites = !strcmp(arguments[1], "ptwrites");

    image = pt_image_alloc(NULL);
    sections = pt_iscache_alloc(NULL);
    pt_iscache_set_limit(sections, UINT64_MAX);
    (strcmp(arguments[1], "blocks") ? list_instructions : count_by_blocks)(&config);
    return 0;
}
