"""The files that gdb reads: the program, its libraries, and names for generated code."""
