"""What runs in the caller's process: starting a supervisor, and asking it to record."""
