// Calls that are hard to count: recursive, inlined, on threads and fibers, thrown out of, unfinished.
#include <cstdlib>
#include <thread>
#include <ucontext.h>

#define APART __attribute__((noipa))

static volatile long sum;

APART void burn(long rounds)
{
    while (rounds--)
        sum = sum + 1;
}

APART void descend(int depth)
{
    if (depth)
        descend(depth - 1);
    else
        burn(5000);
    sum = sum + 1;
}

static inline __attribute__((always_inline)) void folded(int key)
{
    sum = sum + key;
    if (key == 7)
        burn(3000);
    sum = sum * 3;
}

namespace shop {
struct Till {
    APART void add(int) { burn(1); }
    APART void add(double) { burn(2); }
    template <class T> APART T total(T value) const { return burn(3), value; }
};
} // namespace shop

APART void work(long rounds)
{
    burn(rounds);
}

static ucontext_t home, fiber;

APART void yielding(long rounds)
{
    burn(rounds);
    swapcontext(&fiber, &home);
    burn(rounds);
}

APART void throwing(int key)
{
    if (key == 2)
        throw key;
}

APART void leaving(int key)
{
    if (key == 3)
        exit(0);
}

int main(int argc, char **)
{
    static char stack[1 << 16];
    shop::Till till;

    descend(4);
    for (int key = argc; key <= 10 * argc; key++)
        folded(key);
    till.add(1), till.add(1.0), till.total(1);
    work(10);
    std::thread([] { work(20), work(4000); }).join();
    work(30);
    getcontext(&fiber);
    fiber.uc_stack = {stack, 0, sizeof stack};
    fiber.uc_link = &home;
    makecontext(&fiber, [] { yielding(10), yielding(1000), yielding(10); }, 0);
    for (int turn = 0; turn < 4; turn++)
        swapcontext(&home, &fiber), burn(50000);
    for (int key = 1; key <= 3; key++)
        try {
            throwing(key);
        } catch (int) {
        }
    for (int key = 1;; key++)
        leaving(key);
}
