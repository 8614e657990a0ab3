"""The backends that record with the CPU: through perf, or through perf_event_open itself."""
