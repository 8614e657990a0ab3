"""--values: which functions to watch, their types, and where a call leaves each value."""
