/* Calls inlined three deep, in a loop, in a block, and on a cold path. */
#include <stdio.h>
#include <stdlib.h>

static volatile int sink;

static inline int square(int value)
{
    sink = value;
    return value * value;
}

static inline int checked(int value)
{
    if (value > 1000)
        abort();
    return square(value) + square(value + sink);
}

static inline int total(int count)
{
    int sum = 0;
    for (int index = 0; index < count; index++) {
        int part = checked(index);
        sum += part ^ sink;
    }
    return sum;
}

#define TEN(code) code code code code code code code code code code

/* Larger than all that precedes the code in the file. Once it is dropped, its lines lie over it. */
void unused(void)
{
    TEN(TEN(TEN(square(sink);)))
}

int main(int argc, char **argv)
{
    printf("%s %d\n", argv[0], total(argc * 10));
    return checked(argc) == 77;
}
