"""A fork server: holds a program at one place, and has it fork there for each input.

    caller ---- socket ---- supervisor ---- held program ---- server ---- a child for each run
       `------------------ orders, reports, bitmap -----------'

The supervisor copies `agent/` into the held program, which is not traced from then on. It stays
out of every run, unless a child asks it for code that no child has run before.

In software, children run a counting unit that adds to the bitmap, and the agent does what a tracer
would: it asks for new code, and sees to threads and signal handlers. On hardware they run natively,
and the caller decodes their ring. Sessions and both servers hash an edge by
decode/native/edge_hash.h.
"""
