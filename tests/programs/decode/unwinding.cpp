// Leaves functions in every way but returning. Each call of probe() marks a stack to check.
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <stdexcept>
#include <sys/time.h>
#include <ucontext.h>

#define KEEP extern "C" __attribute__((noipa))

static volatile int sink, ticks;
static sigjmp_buf target;
static ucontext_t first, second;

KEEP void probe() { sink = sink + 1; }
#define PROBE() (probe(), sink = 0) // and no tail call

KEEP void callee() { PROBE(); }
KEEP void middle() { callee(); }
KEEP void tail_calls() { middle(), PROBE(); }

KEEP void jumper(int depth)
{
    if (depth == 3)
        siglongjmp(target, 1);
    if (depth < 3)
        jumper(depth + 1);
    sink = 0;
}

KEEP void long_jump()
{
    if (!sigsetjmp(target, 1))
        jumper(0);
    PROBE();
}

struct Guard {
    ~Guard() { PROBE(); }
};

KEEP void thrower() { throw std::runtime_error("thrown"); }
KEEP void guarded()
{
    Guard guard;
    thrower();
}

KEEP void exception()
{
    try {
        guarded();
    } catch (const std::exception &) {
        PROBE();
    }
    PROBE();
}

KEEP void handler(int) { PROBE(); }
KEEP void escaping_handler(int) { PROBE(), siglongjmp(target, 1); }
KEEP void fault() { *(volatile int *)(long)sink = 1; }

KEEP void signal_returns()
{
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    PROBE();
}

KEEP void signal_escapes()
{
    signal(SIGSEGV, escaping_handler);
    if (!sigsetjmp(target, 1))
        fault();
    PROBE();
}

KEEP void tick(int) { ticks = ticks + 1; }
KEEP void timer_storm()
{
    itimerval often = {{0, 500}, {0, 500}}, never = {};
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &often, nullptr);
    for (int round = 0; round < 200 || ticks < 20; round++)
        for (int wait = 0; wait < 1000 || (PROBE(), false); wait++)
            sink = wait;
    setitimer(ITIMER_REAL, &never, nullptr);
}

KEEP void coroutine()
{
    for (;;)
        swapcontext(&second, &first), sink = 0;
}

KEEP void contexts()
{
    static char stack[1 << 16];
    getcontext(&second);
    second.uc_stack = {stack, 0, sizeof stack};
    makecontext(&second, coroutine, 0);
    for (int round = 0; round < 3; round++)
        swapcontext(&first, &second), PROBE();
}

namespace shapes {
template <class Number> __attribute__((noipa)) Number area(Number side) { return side * side; }
}

int main(int, char **arguments)
{
#define CASE(name) if (!strcmp(arguments[1], #name)) name()
    CASE(tail_calls);
    CASE(long_jump);
    CASE(exception);
    CASE(signal_returns);
    CASE(signal_escapes);
    CASE(timer_storm);
    CASE(contexts);
    PROBE();
    return shapes::area(sink);
}
