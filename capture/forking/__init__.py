"""A fork server: holds a program at one place, and has it fork there for each input.

    caller ---- socket ---- supervisor ---- held program ---- server ---- a child for each run
       `------------------ orders, reports, bitmap -----------'

The supervisor copies `agent/` into the held program, which is not traced from then on. It stays
out of every run, unless a child asks it for code that no child has run before.
"""
