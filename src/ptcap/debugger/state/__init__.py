"""What is known at a position: frames, registers and memory."""
