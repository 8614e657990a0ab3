"""Call stacks: the one engine that follows them, and the ways to read it."""
