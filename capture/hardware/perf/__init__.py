"""The perf backend, which has `perf record` write the recording."""
