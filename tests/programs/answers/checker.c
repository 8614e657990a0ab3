/* Goes one way or another for each character of its argument. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noipa))

static volatile long sum;

APART static void digit(void)
{
    sum += 1;
}
APART static void letter(void)
{
    sum += 2;
}
APART static void other(void)
{
    sum += 3;
}

APART static void check(char character)
{
    if (character == '!') /* line: stop */
        exit(1);
    if (character <= '9') /* line: kind */
        digit();
    else
        letter();
    sum++;
}

APART static void spin(int rounds)
{
    for (int outer = 0; outer < 3; outer++) {
        for (int round = 0; round < rounds; round++) /* line: loop */
            other();
        letter();
    }
}

APART static void finish(const char *text)
{
    void (*volatile last)(void) = strchr(text, 'z') ? other : digit;

    last(); /* line: pointer */
    sum++;
}

int main(int argc, char **argv)
{
    for (int index = 0; index < 4; index++)
        check(argv[1][index]);
    spin(argc + 20);
    finish(argv[1]);
    printf("%s %ld\n", argv[1], sum);
    return 0;
}
