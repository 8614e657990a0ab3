"""The targets of scripts/fuzz."""

import zlib

# Python keeps small objects in pools, where the sanitizer sees no overrun. This goes before an
# input, to give it an allocation of its own.
PADDING = bytes(512)


def is_chosen(data, one_in):
    """Whether an input is among the few that take a slow path. Repeating it gives the same."""
    return not zlib.crc32(data) % one_in
