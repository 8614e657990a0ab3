/* A call tree: one node for each path of functions. A parent comes before its children. */
#pragma once

#include "containers.h"

typedef struct {
    uint64_t parent, function;
    uint64_t calls, instructions, time; /* its own, without its children's */
} Node;

typedef struct {
    Buffer nodes;
    Table children;
} Tree;

extern PyTypeObject TreeType;

uint64_t tree_add(Tree *tree, uint64_t parent, uint64_t function);
void tree_free(Tree *tree);

static inline Node *tree_node(Tree *tree, uint64_t index)
{
    return ITEMS(&tree->nodes, Node) + index;
}

static inline uint64_t tree_child(Tree *tree, uint64_t parent, uint64_t function)
{
    uint64_t *child = table_at(&tree->children, parent + 1, function);
    return *child ? *child : (*child = tree_add(tree, parent, function));
}
