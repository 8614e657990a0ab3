/* Recurses 3,000 deep, and only then does its work. */
#define APART __attribute__((noipa))

static volatile long sum;

APART static void labour(void)
{
    for (long round = 0; round < 2000000; round++)
        sum += round;
}

APART static void descend(int depth)
{
    if (depth)
        descend(depth - 1);
    else
        labour();
    sum++;
}

int main(void)
{
    descend(2999);
    return 0;
}
