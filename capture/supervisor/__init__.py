"""The process that makes each recording from start to end, and the channel to its caller."""
