"""Reading perf.data, and the session directory."""
