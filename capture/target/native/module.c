/* The two system calls that a tracer makes at every stop. _native.pyi documents them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* No request blocks, so this keeps the GIL rather than hand it over and wait for it again. */
static PyObject *request(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    unsigned long words[4] = {0};

    for (Py_ssize_t i = 0; i < count && i < 4; i++)
        if ((words[i] = PyLong_AsUnsignedLongMask(arguments[i])) == -1ul && PyErr_Occurred())
            return NULL;
    long result = syscall(SYS_ptrace, words[0], words[1], words[2], words[3]);

    return result < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(result);
}

static PyObject *next_status(PyObject *Py_UNUSED(module), PyObject *argument)
{
    double seconds = PyFloat_AsDouble(argument);
    struct timespec timeout = {seconds, (seconds - (time_t)seconds) * 1e9};
    sigset_t children;
    int status, number;
    pid_t tid;

    if (seconds < 0)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the time is negative");
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    while (!(tid = waitpid(-1, &status, WNOHANG | __WALL))) {
        if (!seconds)
            Py_RETURN_NONE;
        Py_BEGIN_ALLOW_THREADS
        number = sigtimedwait(&children, NULL, &timeout);
        Py_END_ALLOW_THREADS
        if (number < 0)
            Py_RETURN_NONE;
    }
    return tid < 0 ? PyErr_SetFromErrno(PyExc_OSError) : Py_BuildValue("ii", tid, status);
}

static PyMethodDef functions[] = {
    {"request", (PyCFunction)(void (*)(void))request, METH_FASTCALL, NULL},
    {"next_status", next_status, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ptcap.capture.target._native",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModuleDef_Init(&definition);
}
