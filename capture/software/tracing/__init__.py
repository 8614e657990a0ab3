"""The ptrace loop, and what it does at each kind of stop."""
