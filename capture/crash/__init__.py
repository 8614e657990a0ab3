"""What ended a process that crashed, and its core. Any tracer can tell `watch.py` what it sees."""
