/* Counts by function, and if it is wanted by call path. */
#pragma once

#include "../containers.h"

typedef struct {
    uint64_t instructions, time;
} Cost;

/* While a function is on the stack, `inclusive` is less by the cost so far when it came there. */
typedef struct {
    uint64_t function, calls;
    Cost own, inclusive;
    uint64_t open; /* its frames on the stack */
} Total;

typedef struct {
    uint64_t parent, function, calls;
    Cost own;
} Node;

/* The first total is that of no function. A parent comes before its children, but for the callers
 * that were found last. */
typedef struct {
    Buffer totals, nodes; /* without a tree there are no nodes */
    Table by_function, children;
    uint32_t root;
    Cost spent;
} Tally;

void tally_init(Tally *tally, bool has_tree);
void tally_clear(Tally *tally);
void tally_free(Tally *tally);
uint32_t tally_add_total(Tally *tally, uint64_t function);
uint32_t tally_add_node(Tally *tally, uint32_t parent, uint64_t function);
/* Add counts that were made on top of the total `total` and the node `node`. */
void tally_add_totals(Tally *tally, uint32_t total, const Total *totals, size_t count);
void tally_add_nodes(Tally *tally, uint32_t node, const Node *nodes, size_t count, size_t root);
/* Move all that `other` has counted into `tally`. */
void tally_absorb(Tally *tally, Tally *other);
/* Everything so far ran above `function`. */
void tally_add_caller(Tally *tally, uint64_t function);

static inline void add_cost(Cost *sum, Cost cost)
{
    sum->instructions += cost.instructions;
    sum->time += cost.time;
}

static inline Total *total_at(const Tally *tally, uint32_t index)
{
    return ITEMS(&tally->totals, Total) + index;
}

static inline Node *node_at(const Tally *tally, uint32_t index)
{
    return ITEMS(&tally->nodes, Node) + index;
}

static inline uint32_t tally_total(Tally *tally, uint64_t function)
{
    uint64_t *index = table_at(&tally->by_function, function | !function, 0);
    return *index ? *index : (*index = tally_add_total(tally, function));
}

static inline uint32_t tally_child(Tally *tally, uint32_t parent, uint64_t function)
{
    uint64_t *index = table_at(&tally->children, parent + 1ull, function);
    return (*index ? *index : (*index = tally_add_node(tally, parent, function) + 1ull)) - 1;
}
