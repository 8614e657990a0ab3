"""The direct backend, which opens the events and drains the rings itself."""
