/* A shared library, with a function that only its constructor calls. */
static volatile int calls;

__attribute__((noinline)) int in_library(int value)
{
    return value + calls++;
}

__attribute__((noinline)) void in_constructor(void)
{
    calls = 0;
}

__attribute__((constructor)) static void start(void)
{
    in_constructor();
}
