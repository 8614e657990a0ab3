/* What Linux 6.1's PT driver would accept, given the capabilities in the sysfs tree. */
#include "rig.h"

#define CAP(name) file_number(settings.pmu, "caps/" name, "", 16)

/* pt_event_valid() */
bool config_valid(u64 config)
{
    const u64 pt = 1, cyc = 1 << 1, pwr_evt = 1 << 4, fup_on_ptw = 1 << 5, mtc = 1 << 9,
              tsc_en = 1 << 10, noretcomp = 1 << 11, ptw = 1 << 12, branch = 1 << 13,
              event = 1ULL << 31, notnt = 1ULL << 55;
    const u64 known = pt | cyc | pwr_evt | fup_on_ptw | mtc | tsc_en | noretcomp | ptw | branch |
                      event | notnt | 15 << 14 | 15 << 19 | 15 << 24;
    int mtc_period = config >> 14 & 15, cyc_thresh = config >> 19 & 15;
    int psb_period = config >> 24 & 15;

    return !(
        (config & ~known) || ((config & cyc || cyc_thresh || psb_period) && !CAP("psb_cyc")) ||
        (psb_period && !(CAP("psb_periods") >> psb_period & 1)) ||
        (cyc_thresh && !(CAP("cycle_thresholds") >> cyc_thresh & 1)) ||
        ((config & mtc || mtc_period) && !(CAP("mtc") && CAP("mtc_periods") >> mtc_period & 1)) ||
        (config & pwr_evt && !CAP("power_event_trace")) ||
        (config & event && !CAP("event_trace")) || (config & notnt && !CAP("tnt_disable")) ||
        (config & ptw && !CAP("ptwrite")) || (config & fup_on_ptw && !(config & ptw)) ||
        (config & branch && !(config & pt)));
}

/* Checks "ACTION START[/SIZE][@FILE],..." and returns 0 or an errno. */
int filter_error(struct event *event, const char *filter)
{
    char text[PAGE], *rest, *action;
    bool unsupported = false;
    struct filter found = {0};
    long count = 0;

    if (!CAP("num_address_ranges") || strlen(filter) >= sizeof text)
        return EINVAL;
    strcpy(text, filter);
    for (char *from = text; (action = strtok_r(from, " ,\n", &rest)); from = NULL, count++) {
        bool is_filter = !strcmp(action, "filter"), is_start = !strcmp(action, "start");
        char *range = strtok_r(NULL, " ,\n", &rest), *end;
        struct stat file;
        u64 start, size = 0;

        if (!(is_filter || is_start || !strcmp(action, "stop")))
            return EINVAL;
        if (!range || *range < '0' || *range > '9')
            return EINVAL;
        start = strtoull(range, &end, 0);
        if (*end == '/')
            size = strtoull(end + 1, &end, 0);
        if ((*end && *end != '@') || (is_filter && !size))
            return EINVAL;
        if (*end && event->tid == -1)
            return EOPNOTSUPP; /* file filters need a task */
        if (*end && stat(end + 1, &file))
            return errno;
        if (*end && !S_ISREG(file.st_mode))
            return EINVAL;
        if (!*end && settings.before_5_13 && event->attr.exclude_kernel)
            return EINVAL; /* it takes the addresses for the kernel's */
        if (!*end && found.count < 4)
            found.start[found.count] = start, found.size[found.count++] = size;
        unsupported |= is_start || !size;
    }
    if (unsupported || count > CAP("num_address_ranges"))
        return EOPNOTSUPP;
    event->filter = found;
    return 0;
}
