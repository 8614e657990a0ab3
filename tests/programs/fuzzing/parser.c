/* A small parser with a planted crash. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

static volatile unsigned total;

static int by_value(const void *left, const void *right)
{
    return *(const uint8_t *)left - *(const uint8_t *)right;
}

static void add(unsigned value)
{
    total += value;
}

static void mix(unsigned value)
{
    total = total * 31 ^ value;
}

__attribute__((noinline)) void planted(void)
{
    *(volatile int *)(uintptr_t)(total & 8) = 1;
}

__attribute__((noinline)) static void parse(const uint8_t *data, size_t size)
{
    static void (*const volatile actions[])(unsigned) = {add, mix};
    uint8_t sorted[8];

    for (size_t i = 0; i < size; i++)
        switch (data[i] % 16) {
        case 0:
            total += 3;
            break;
        case 1:
            actions[data[i] >> 4 & 1](i);
            break;
        case 2:
            total *= 5;
            break;
        case 3:
            if (size - i >= sizeof sorted)
                qsort(memcpy(sorted, data + i, sizeof sorted), sizeof sorted, 1, by_value);
            break;
        case 4:
            total ^= 0x55;
            break;
        case 5:
            total >>= 1;
            break;
        }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const volatile uint8_t *magic = data;

    if (size >= 3 && magic[0] == 'b' && magic[1] == 'u' && magic[2] == 'g')
        planted();
    parse(data, size);
    return 0;
}
