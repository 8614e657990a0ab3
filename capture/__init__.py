"""Recording: the options, what a backend must do, and the rooms that do it."""
