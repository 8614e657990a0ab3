"""The fast engine: runs copies of the program's code that log the branches that they take.

The copies of one file's code form a unit, which every process that maps the file shares, and which
a cache on disk keeps for later recordings. Any other code goes into the process's private unit. The
copies keep the program's registers, flags and stack exactly, and use GS to reach the thread's slots
and log. r11 holds the log's index wherever the program's code does not name it. Whatever stops a
thread there, `recovery` first turns its state back into the program's own.

Calls push the program's own return address, and indirect branches go through a table in the
process's `home`. A branch to a PLT stub counts as one of those, and skips the stub.

Because of `recovery`, signals, the system calls that matter, single steps and detaching all happen
at the program's real addresses, with the same code for both engines.

With --values, a function's first block logs its arguments and marks its return address in a table.
Any return to a marked address logs a result, so tail calls need no help.
"""
