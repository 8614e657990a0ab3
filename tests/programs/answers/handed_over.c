/* One thread makes a string and another frees it, with many calls in between. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((noipa)) static char *copy(const char *text)
{
    return strdup(text);
}

__attribute__((noipa)) static void take(char *text)
{
    free(text);
}

__attribute__((noipa)) static double scale(int number)
{
    return number + 0.5;
}

static void *work(void *text)
{
    take(text);
    return NULL;
}

int main(void)
{
    char *text = copy("handed over");
    pthread_t thread;

    printf("%p\n", text);
    for (int i = -7; i < 29993; i++)
        scale(i);
    pthread_create(&thread, NULL, work, text);
    return pthread_join(thread, NULL);
}
