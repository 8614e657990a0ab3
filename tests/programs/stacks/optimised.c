/* Tail calls, direct, indirect and through the PLT, and inlined calls, some within others. */
#include <stdlib.h>
#include <string.h>

#define KEEP __attribute__((noipa))
#define INLINE static inline __attribute__((always_inline))

static volatile long sink;
static char text[64] = "some text";

KEEP void work(long turns)
{
    while (turns--)
        sink++;
}

KEEP void relay(long turns)
{
    work(turns + 1);
}
KEEP void handle(long key)
{
    relay(key == 50 ? 10000 : 10);
}
static void (*volatile chosen)(long) = handle;
KEEP void dispatch(long key)
{
    chosen(key);
}
KEEP size_t measure(const char *string)
{
    return strlen(string);
}

INLINE void innermost(long key)
{
    dispatch(key), sink += measure(text);
}
INLINE void outermost(long key)
{
    sink = key, innermost(key), sink ^= 1;
}

KEEP void pong(long turns);
KEEP void pang(long turns);
KEEP void ping(long turns)
{
    turns ? pong(turns - 1) : work(100);
}
KEEP void pong(long turns)
{
    turns % 3 ? ping(turns) : pang(turns);
}
KEEP void pang(long turns)
{
    ping(turns);
}

int main(int count, char **arguments)
{
    for (long key = 0; key < 100; key++)
        outermost(key);
    if (count > 1)
        ping(atol(arguments[1]));
    return 0;
}
