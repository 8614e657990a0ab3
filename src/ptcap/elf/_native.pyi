from ptcap.elf.libdw import Die

def line_sequences(program: memoryview, /) -> list[bytes]:
    """The sequences of the line program that starts here, each with the row that ends it.

    A row is two 64-bit words: its address, and `line | file << 32 | is_statement << 63`.
    """

def link_libdw(handle: int, /) -> None:
    """Take libdw's functions from what `dlopen` gave. The two below need them."""

def function_ranges(unit: Die, /) -> list[tuple[int, int, bytes]]:
    """The start and end of each part of each function that a unit defines, with its entry."""

def inlined_copies(function: bytes, /) -> tuple[bytes, bytes, bytes]:
    """Where each stretch of addresses ends, the number of its innermost copy, and the copies.

    The first two are 64-bit words. The last are rows of scopes.c's `Copy`.
    """
