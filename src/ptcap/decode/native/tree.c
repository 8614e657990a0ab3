#include "tree.h"

/* Returns node 0 when memory runs out. */
uint64_t tree_add(Tree *tree, uint64_t parent, uint64_t function)
{
    size_t index = LENGTH(&tree->nodes, Node);
    APPEND(&tree->nodes, Node, .parent = parent, .function = function);
    return LENGTH(&tree->nodes, Node) > index ? index : 0;
}

void tree_free(Tree *tree)
{
    buffer_free(&tree->nodes);
    table_free(&tree->children);
}

typedef struct {
    PyObject_HEAD
    Tree tree;
} TreeObject;

static bool check_node(TreeObject *self, uint64_t node)
{
    if (node >= LENGTH(&self->tree.nodes, Node))
        PyErr_SetString(PyExc_IndexError, "no such node");
    return !PyErr_Occurred();
}

static PyObject *new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    TreeObject *self = (TreeObject *)PyType_GenericNew(type, arguments, keywords);
    if (self)
        tree_add(&self->tree, 0, 0);
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(TreeObject *self)
{
    tree_free(&self->tree);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *child(TreeObject *self, PyObject *arguments)
{
    unsigned long long parent, function, calls;

    if (!PyArg_ParseTuple(arguments, "KKK", &parent, &function, &calls) ||
        !check_node(self, parent))
        return NULL;
    uint64_t node = tree_child(&self->tree, parent, function);
    tree_node(&self->tree, node)->calls += calls;
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(node);
}

static PyObject *wait_at(TreeObject *self, PyObject *arguments)
{
    unsigned long long node, time;

    if (!PyArg_ParseTuple(arguments, "KK", &node, &time) || !check_node(self, node))
        return NULL;
    tree_node(&self->tree, node)->time += time;
    Py_RETURN_NONE;
}

static void add_nodes(Tree *tree, uint64_t at, const char *nodes, size_t first, size_t count)
{
    uint64_t *homes = malloc(count * sizeof(uint64_t));

    if (!homes)
        PyErr_NoMemory();
    for (size_t index = 0; index < count && !PyErr_Occurred(); index++) {
        Node node;
        memcpy(&node, nodes + (first + index) * sizeof(Node), sizeof(Node));
        if (index && node.parent - first >= index) {
            PyErr_SetString(PyExc_ValueError, "a node comes before its parent");
            break;
        }
        homes[index] = index ? tree_child(tree, homes[node.parent - first], node.function) : at;
        Node *home = tree_node(tree, homes[index]);
        home->calls += node.calls;
        home->instructions += node.instructions;
        home->time += node.time;
    }
    free(homes);
}

static PyObject *graft(TreeObject *self, PyObject *arguments)
{
    unsigned long long at, first, stop;
    const char *nodes;
    Py_ssize_t size;

    if (!PyArg_ParseTuple(arguments, "Ky#KK", &at, &nodes, &size, &first, &stop) ||
        !check_node(self, at))
        return NULL;
    if (first >= stop || stop > size / sizeof(Node))
        return PyErr_Format(PyExc_IndexError, "no such nodes");
    add_nodes(&self->tree, at, nodes, first, stop - first);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *nodes(TreeObject *self, PyObject *Py_UNUSED(arguments))
{
    return PyBytes_FromStringAndSize(self->tree.nodes.data, self->tree.nodes.size);
}

PyTypeObject TreeType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ptcap.decode._native.Tree",
    .tp_basicsize = sizeof(TreeObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"child", (PyCFunction)child, METH_VARARGS, NULL},
            {"wait_at", (PyCFunction)wait_at, METH_VARARGS, NULL},
            {"graft", (PyCFunction)graft, METH_VARARGS, NULL},
            {"nodes", (PyCFunction)nodes, METH_NOARGS, NULL},
            {0},
        },
};
