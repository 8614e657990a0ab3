/* Threads that call functions in every way, and print how often they called each. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define KEEP __attribute__((noipa))
#define THREADS 3

static struct {
    _Atomic long leaf, fibonacci, by_pointer, tail_caller, compare, work;
} calls;

static KEEP long leaf(long value)
{
    calls.leaf++;
    return value * 3 + 1;
}

static KEEP long fibonacci(long n)
{
    calls.fibonacci++;
    return n < 2 ? leaf(n) ^ 1 : fibonacci(n - 1) ^ (fibonacci(n - 2) + 1);
}

static KEEP long tail_caller(long value)
{
    calls.tail_caller++;
    return leaf(value + 1);
}

static KEEP long by_pointer(long value)
{
    calls.by_pointer++;
    return value & 1 ? tail_caller(value) : value;
}

static KEEP int compare(const void *first, const void *second)
{
    calls.compare++;
    return *(const long *)first % 97 - *(const long *)second % 97;
}

static KEEP void *work(void *number)
{
    long (*volatile pointer)(long) = by_pointer;
    long values[64], rounds = 20 * ((long)number + 1);

    calls.work++;
    for (long round = 0; round < rounds; round++)
        values[round] = fibonacci(round % 9) + pointer(round);
    qsort(values, rounds, sizeof *values, compare);
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];

    for (long number = 0; number < THREADS; number++)
        pthread_create(&threads[number], NULL, work, (void *)number);
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], NULL);
    printf("{\"leaf\": %ld, \"fibonacci\": %ld, \"by_pointer\": %ld, \"tail_caller\": %ld, "
           "\"compare\": %ld, \"work\": %ld}\n",
           calls.leaf, calls.fibonacci, calls.by_pointer, calls.tail_caller, calls.compare,
           calls.work);
    return 0;
}
