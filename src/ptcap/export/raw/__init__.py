"""The formats that pass on the PT packets, for another tool to decode."""
