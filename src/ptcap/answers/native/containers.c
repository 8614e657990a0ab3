/* The decoder's, which its own module does not export. */
#include "../../decode/native/containers.c"
