def load_acquire(page: memoryview, offset: int, /) -> int:
    """The u64 at `offset`, read before anything that follows."""

def store_release(page: memoryview, offset: int, value: int, /) -> None:
    """Write the u64 at `offset`, after everything that came before."""

def read_tsc() -> int: ...
