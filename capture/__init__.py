"""Recording: host probing, the lifetime of the target, and the backends."""
