from ptcap.capture.software.output.log import Entries

PSB_PERIOD: int
VALUES_SIZE: int

def new_encoder(timed: bool, compress_returns: bool, filtered: bool, written: int, /) -> bytearray:
    """The state of one thread's encoder, whose stream has `written` bytes so far."""

def encode(
    encoder: bytearray, log: Entries, ranges: bytes, packets: memoryview, values: bytearray, /
) -> tuple[int, int, bytes, bytes]:
    """Encode as much of a log as there is room for. Returns how much that is, and its size.

    The stack pointers of its irregular branches come third, and a block of its values last.
    `values` is their state: at first VALUES_SIZE zeros, or else empty if the log has none.
    `ranges` are the filter's, each a start and an end of 64 bits.
    """

def births_in(log: Entries, /) -> set[int]:
    """The TSC of each BORN entry."""
