"""The session format, and reading it."""
