/* For -O2: inlined, tail and recursive calls, callbacks, lazy binding and frames of every shape.
 * Its path depends on no address, so a live run takes the same one. */
#include <alloca.h>
#include <stdlib.h>
#include <string.h>

#define KEEP __attribute__((noipa))

struct node {
    struct node *left, *right;
    long key;
};

static volatile long sink;
static unsigned seed = 1;
static char digits[] = "1234567";

static inline unsigned next(void)
{
    return (seed = seed * 1103515245 + 12345) >> 16;
}

static inline long mixed(long value)
{
    return value * 31 + next() % 7;
}

static int compare(const void *left, const void *right)
{
    return (int)(mixed(*(const long *)left) / 31 - *(const long *)right);
}

static struct node *insert(struct node *node, long key)
{
    if (!node) {
        node = calloc(1, sizeof *node);
        node->key = key;
    } else if (key < node->key) {
        node->left = insert(node->left, key);
    } else {
        node->right = insert(node->right, key);
    }
    return node;
}

static void release(struct node *node)
{
    if (node) {
        release(node->left);
        release(node->right);
        free(node);
    }
}

KEEP long spin(long turns)
{
    while (turns-- > 0)
        sink += mixed(turns);
    return sink;
}

KEEP long relay(long turns)
{
    return spin(turns + 1);
}

KEEP long either(long turns)
{
    return turns % 2 ? relay(turns) : spin(turns);
}

KEEP long parse(long skipped)
{
    return strtol(digits + skipped % 4, NULL, 10);
}

static long (*volatile chosen)(long) = relay;

KEEP long dispatch(long turns)
{
    return chosen(turns);
}

KEEP long on_the_stack(long count)
{
    volatile long *cells = alloca((count + 1) * sizeof *cells);
    _Alignas(64) volatile long aligned = count;

    for (long index = 0; index <= count; index++)
        cells[index] = relay(index % 2) + aligned;
    return cells[count];
}

int main(void)
{
    struct node *tree = NULL;
    long keys[12];

    for (int round = 0; round < 12; round++) {
        for (int index = 0; index < 12; index++)
            tree = insert(tree, keys[index] = next() % 100);
        qsort(keys, 4, sizeof *keys, compare);
        sink += either(round) + dispatch(round) + parse(round) + on_the_stack(round);
        if (round % 4 == 3)
            release(tree), tree = NULL;
    }
}
