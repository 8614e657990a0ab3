"""What ran, from a session."""
