def skip_records(records: bytes, start: int, wanted: bytes, /) -> int:
    """The offset of the first record from `start` that is wanted, malformed or not whole.

    `wanted` has a flag for each type below 256. The last flag stands for all higher types too.
    """

def map_file(descriptor: int, size: int, /) -> memoryview:
    """A read-only view of a file's first `size` bytes, which outlives the descriptor."""

def reserve(descriptor: int, offset: int, size: int, /) -> bool:
    """Allocate blocks beyond a file's end, if the file system can.

    os.posix_fallocate would change the size, and where it cannot allocate it writes.
    """

def scan_batch(
    descriptor: int, start: int, end: int, wanted: bytes, time_at: int, /
) -> tuple[int, bytes, list[tuple[bytes, int, int, bytes]]]:
    """Where a batch ends, its records other than chunks, and its groups.

    A group is a record, that record's offset, the size of its extents, and those as pairs of u64.
    """

def read_extents(descriptor: int, extents: bytes, skip: int, into: memoryview, /) -> int:
    """Read the extents joined, less their first `skip` bytes. Return how many bytes were read."""

def index_values(records: bytes | memoryview, function: int, /) -> bytes:
    """The key and the offset of each of a function's records, as 64 bits each."""

def find_result(records: bytes | memoryview, start: int, frame: int, /) -> int:
    """The offset of the result that a frame awaits at `start`: -1 if none comes, -2 if not yet."""

def unpack_values(block: bytes, plain_size: int, base: int, least: int, /) -> bytes:
    """A block's records, as far as it is sound."""
