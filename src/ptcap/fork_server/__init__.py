"""Fuzzing: one start of a program serves many inputs, for Python or for AFL++."""
