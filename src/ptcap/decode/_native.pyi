from collections.abc import Iterator
from typing import Protocol

from typing_extensions import Buffer

PACKET_KINDS: str  # one name a line, in the order of their numbers

ENDS_FALL: int
ENDS_PTWRITE: int
ENDS_MOV_CR3: int
ENDS_JUMP: int
ENDS_CALL: int
ENDS_CONDITIONAL: int
ENDS_RETURN: int
ENDS_INDIRECT_JUMP: int
ENDS_INDIRECT_CALL: int
ENDS_FAR_JUMP: int
ENDS_FAR_CALL: int
ENDS_FAR_RETURN: int
ENDS_VM_ENTRY: int
ENDS_MISSING: int
ENDS_INVALID: int
ENDS_STRADDLING: int
MODE_ADDRESSES: int
MODE_BLOCKS: int
MODE_CALLS: int
MODE_PROFILE: int
MODE_COVERAGE: int
MODE_PTWRITES: int
RECORD_CALL: int
RECORD_RETURN: int
RECORD_JUMP: int
RECORD_UNWIND: int
RECORD_TRAP: int
RECORD_UNTRAP: int
RECORD_RESUME: int
RECORD_SUSPEND: int
RECORD_EXIT: int
RECORD_GAP: int
RECORD_BLOCK: int
RECORD_PTWRITE: int
RECORD_GRAFT: int
RECORD_UNSEAT: int
RECORD_FRAME: int
GAP_OVERFLOW: int
GAP_MISSING_CODE: int
GAP_BAD_INSTRUCTION: int
GAP_BAD_PACKET: int
GAP_MISMATCH: int
GAP_UNKNOWN_RETURN: int
BLOCK_ENTRY: int
BLOCK_VAGUE: int
BLOCK_NOWHERE: int
STOP_END: int
STOP_FULL: int
STOP_CONTEXT: int
ERRATUM_BDM64: int
ERRATUM_SKD007: int
ERRATUM_SKD022: int
ERRATUM_SKL014: int
ERRATUM_SKZ84: int

class Graph:
    """The blocks of `size` bytes of code. A subclass disassembles them."""

    bytes_held: int
    def __init__(self, size: int, /) -> None: ...
    def disassemble(self, offset: int, word_bits: int, /) -> tuple[bytes, int, int, int, int]:
        """The instructions' lengths, the ending, a direct target, the function and the flags."""

class _Host(Protocol):
    def locate(self, address: int, straddling: bool, /) -> tuple[Graph, int]:
        """The graph that holds `address`, and where it starts."""

    def is_filtered_out(self, address: int, /) -> bool: ...

class Flow:
    """Follows one piece of trace, up to the first PSB at or after `limit`. Times are the TSC."""

    now: int
    graphs: dict[int, Graph]  # by id(), as the output names them
    def __init__(
        self,
        data: Buffer,
        host: _Host,
        mode: int,
        limit: int,
        errata: int,
        has_branches: bool,
        clock: tuple[int, int, int, int, int],
        time: int,
        returns: tuple[int, ...],
    ) -> None: ...
    def run(self, until: int, /) -> int:
        """Go on until the end, until the output is full, or until the time is `until`."""

    def leave_thread(self) -> None: ...
    def forget(self, first: int, last: int, /) -> None:
        """Ask the host again about these addresses."""

    def take(self) -> tuple[bytes, bytes, int]:
        """The records, the mode's bulk data and the instruction count since the last call."""

    def take_coverage(self) -> tuple[bytes, bytes]: ...
    def returns(self) -> tuple[bytes, int, bool, bool]:
        """The stack of compressed returns, and its `borrowed`, `severed` and `wanting`."""

class Tree:
    """A call tree, whose root is node 0."""

    def child(self, parent: int, function: int, calls: int, /) -> int: ...
    def wait_at(self, node: int, time: int, /) -> None: ...
    def graft(self, at: int, nodes: bytes, first: int, stop: int, /) -> None:
        """Add the subtree in nodes[first:stop], whose root stands for node `at`."""

    def nodes(self) -> bytes: ...

class Packets:
    """The offset, size, kind, value and detail of each packet."""

    def __init__(self, data: Buffer, errata: int, /) -> None: ...
    def __iter__(self) -> Iterator[tuple[int, int, int, int, int]]: ...

def count_packets(data: Buffer, errata: int, /) -> tuple[bytes, int]:
    """The packets and the bytes of each kind, as pairs of words, and the last TSC."""

def find_cut(data: Buffer, errata: int, has_branches: bool, /) -> tuple[int, int] | None:
    """The start and the end of the first PSB+ in the midst of running code."""

def sift_calls(
    log: Buffer,
    function: int,
    by_time: bool,
    least: int,
    least_wait: int,
    window: tuple[int, int],
    limits: Buffer,
    counts: Buffer,
    /,
) -> tuple[bytes, int]:
    """Drop the calls that are short or outside the window, up to the first RESUME that is kept.

    Returns the other records and the bytes read. Each short call in the window is added to the
    word of `counts` for the last of `limits` that it reaches.
    """
