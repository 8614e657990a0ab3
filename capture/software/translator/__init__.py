"""The fast engine: runs copies of the program's code that log the branches that they take.

The copies live in a cache that the tracer shares with the process. They keep the program's
registers, flags and stack exactly, and use GS to reach the thread's scratch slots and log.
Whatever stops a thread there, `recovery` first turns its state back into the program's own.
"""
