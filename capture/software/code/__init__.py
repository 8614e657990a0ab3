"""What code a traced process has, and what its instructions do to the flow."""
