"""A session as gdb's target: a stub that gdb starts on a pipe, and an extension in gdb."""
