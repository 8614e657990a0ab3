"""What names the code in a mapping: its file, or the logs of the compiler that generated it."""
