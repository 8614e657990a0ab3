/* Prints a pointer into each kind of block, and then uses one of them after its free. */
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
    char *small = malloc(40), *zeros = calloc(10, 30), *grown = realloc(malloc(8), 5000);
    char *large = malloc(1 << 20), *volatile inside = large + 5000;

    printf("%p %p %p %p\n", small, zeros, grown, large);
    fflush(stdout);
    free(large);
    return *inside;
}
