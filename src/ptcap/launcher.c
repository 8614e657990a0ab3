/*
 * The `ptcap` command. It only starts the script beside it, which knows where Python is.
 *
 * afl-fuzz and afl-cmin refuse a target that is a script, or that lacks the name below.
 */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define SCRIPT "ptcap-python"
#define FOR_AFL "__AFL_SHM_ID"

int main(__attribute__((unused)) int argc, char **argv)
{
    char path[PATH_MAX + sizeof SCRIPT] = SCRIPT;

    /* AFL_PRELOAD is meant for the program, which gets it back, and might break Python. */
    if (getenv(FOR_AFL) && getenv("AFL_PRELOAD"))
        unsetenv("LD_PRELOAD");
    if (realpath((const char *)getauxval(AT_EXECFN), path) || realpath("/proc/self/exe", path)) {
        strcpy(strrchr(path, '/') + 1, SCRIPT);
        execv(path, argv);
    }
    fprintf(stderr, "ptcap: cannot run %s: %s\n", path, strerror(errno));
    fputs("  fix: link to ptcap where it was installed, or install it again\n", stderr);
    return 125;
}
