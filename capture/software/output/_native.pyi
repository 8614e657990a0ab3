PSB_PERIOD: int

def new_encoder(timed: bool, compress_returns: bool, filtered: bool, /) -> bytearray:
    """The state of one stream's encoder. Its first packet will be a PSB."""

def encode(
    encoder: bytearray, paths: bytearray, log: bytes | bytearray | memoryview, ranges: bytes, /
) -> bytes:
    """The packets for a piece of a log. It releases the GIL.

    `ranges` are the pairs of start and end addresses that a filtered encoder traces.
    """
