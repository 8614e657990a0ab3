/* Calls `handle` as often as it is told. One call computes, one sleeps, and one waits for a lock.
 */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#define APART __attribute__((noipa))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t is_held;
static volatile long sum;
static long count;

APART static void sift(long rounds)
{
    while (rounds--)
        sum += rounds;
}

APART static void compact(void)
{
    sift(1000000);
}

APART static void refresh(void)
{
    usleep(120000);
}

APART static void store(void)
{
    pthread_mutex_lock(&lock);
    sum++;
    pthread_mutex_unlock(&lock);
}

APART static void parse(long key)
{
    sift(20 + key % 3);
}

APART static void handle(long key)
{
    parse(key);
    if (key == count / 4)
        compact();
    if (key == count / 2)
        refresh();
    if (key % (count / 8) == 0)
        store();
}

static void *hold(void *unused)
{
    pthread_mutex_lock(&lock);
    sem_post(&is_held);
    while (lock.__data.__lock != 2) /* until it has a waiter */
        usleep(1000);
    usleep(60000);
    pthread_mutex_unlock(&lock);
    return unused;
}

int main(int argc, char **argv)
{
    pthread_t holder;

    count = argc > 1 ? atol(argv[1]) : 8000;
    sem_init(&is_held, 0, 0);
    for (long key = 1; key <= count; key++) {
        if (key == count / 4 * 3) {
            pthread_create(&holder, NULL, hold, NULL);
            sem_wait(&is_held);
        }
        handle(key);
    }
    return pthread_join(holder, NULL);
}
