/* Crashes that leave little in the trace: a call of a null pointer, and a bare recursion. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

static void call(void (*callback)(void), int kept)
{
    callback();
}

static void give_up(int number)
{
    abort();
}

static long recurse(long depth)
{
    return recurse(depth + 1) + 1;
}

int main(int count, char **arguments)
{
    int local = 5;

    if (arguments[1][0] == 'h')
        signal(SIGSEGV, give_up);
    if (arguments[1][0] == 'r' && !setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 18, 1 << 18}))
        recurse(0);
    call(NULL, local + 1);
}
