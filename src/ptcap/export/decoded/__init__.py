"""The formats that hold what ptcap has decoded."""
