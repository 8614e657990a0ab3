"""What changed between two sessions: the cost of two builds, or the path of two runs."""
