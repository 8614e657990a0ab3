"""The calls of one function: how much they cost, which were slow, and why."""
