"""From each thread's log of branches to the packets of a perf.data."""
