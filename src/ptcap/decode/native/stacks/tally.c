#include "tally.h"

void tally_init(Tally *tally, bool has_tree)
{
    *tally = (Tally){0};
    tally_add_total(tally, 0);
    if (has_tree)
        tally_add_node(tally, 0, 0);
}

void tally_clear(Tally *tally)
{
    bool has_tree = tally->nodes.size;

    tally->totals.size = tally->nodes.size = tally->root = 0;
    tally->spent = (Cost){0};
    table_clear(&tally->by_function);
    table_clear(&tally->children);
    tally_add_total(tally, 0);
    if (has_tree)
        tally_add_node(tally, 0, 0);
}

void tally_free(Tally *tally)
{
    buffer_free(&tally->totals);
    buffer_free(&tally->nodes);
    table_free(&tally->by_function);
    table_free(&tally->children);
}

/* This and the next return 0 when memory runs out. */
uint32_t tally_add_total(Tally *tally, uint64_t function)
{
    size_t index = LENGTH(&tally->totals, Total);
    APPEND(&tally->totals, Total, .function = function);
    return LENGTH(&tally->totals, Total) > index ? index : 0;
}

uint32_t tally_add_node(Tally *tally, uint32_t parent, uint64_t function)
{
    size_t index = LENGTH(&tally->nodes, Node);
    APPEND(&tally->nodes, Node, .parent = parent, .function = function);
    return LENGTH(&tally->nodes, Node) > index ? index : 0;
}

void tally_add_totals(Tally *tally, uint32_t total, const Total *totals, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        const Total *more = &totals[index];
        Total *sum = total_at(tally, index ? tally_total(tally, more->function) : total);
        sum->calls += more->calls;
        add_cost(&sum->own, more->own);
        add_cost(&tally->spent, more->own);
        if (!sum->open)
            add_cost(&sum->inclusive, more->inclusive);
    }
}

void tally_add_nodes(Tally *tally, uint32_t node, const Node *nodes, size_t count, size_t root)
{
    uint32_t *homes = calloc(count, sizeof *homes);

    if (!homes) {
        PyErr_NoMemory();
        return;
    }
    homes[root] = node;
    for (size_t index = root; index--;)
        if (nodes[index].parent > index && nodes[index].parent <= root)
            homes[index] = tally_child(tally, homes[nodes[index].parent], nodes[index].function);
    for (size_t index = 0; index < count; index++) {
        const Node *more = &nodes[index];
        if (more->parent < index && index != root)
            homes[index] = tally_child(tally, homes[more->parent], more->function);
        node_at(tally, homes[index])->calls += more->calls;
        add_cost(&node_at(tally, homes[index])->own, more->own);
    }
    free(homes);
}

void tally_absorb(Tally *tally, Tally *other)
{
    if (LENGTH(&tally->totals, Total) == 1 && !other->root) {
        Tally empty = *tally;
        *tally = *other;
        *other = empty;
        return;
    }
    tally_add_totals(tally, 0, total_at(other, 0), LENGTH(&other->totals, Total));
    if (tally->nodes.size && other->nodes.size)
        tally_add_nodes(tally, 0, node_at(other, 0), LENGTH(&other->nodes, Node), other->root);
    tally_clear(other);
}

void tally_add_caller(Tally *tally, uint64_t function)
{
    uint32_t total = tally_total(tally, function), caller = tally->root;

    total_at(tally, total)->inclusive = tally->spent;
    if (tally->nodes.size) {
        tally->root = tally_add_node(tally, 0, 0);
        node_at(tally, caller)->parent = tally->root;
        node_at(tally, caller)->function = function;
        *table_at(&tally->children, tally->root + 1ull, function) = caller + 1ull;
    }
}
