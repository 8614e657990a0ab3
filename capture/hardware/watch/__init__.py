"""What watches the target beside a hardware trace: for its code, and for a trigger."""
