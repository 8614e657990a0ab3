from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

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
MODE_STEPS: int
MODE_COVERAGE: int
MODE_PTWRITES: int
MODE_CALLS: int
MODE_TOTALS: int
MODE_TREE: int
RECORD_CALL: int
RECORD_JUMP: int
RECORD_INDIRECT_JUMP: int
RECORD_RETURN: int
RECORD_TRAP: int
RECORD_UNTRAP: int
RECORD_RESUME: int
RECORD_SUSPEND: int
RECORD_EXIT: int
RECORD_GAP: int
RECORD_BLOCK: int
RECORD_PTWRITE: int
RECORD_INLINED: int
RECORD_POINTER: int
RECORD_SLOT: int
RECORD_SUMMARY: int
FRAME_BOTTOM: int
FRAME_CALLED: int
FRAME_ASSUMED: int
FRAME_HANDLER: int
FRAME_RESTORER: int
FRAME_TRAPPED: int
FRAME_TAIL: int
FRAME_INLINED: int
FRAME_GUESSED: int
SPAN_UNWANTED: int
SPAN_SYSTEM_CALL: int
SPAN_INTERRUPTION: int
SPAN_ENTER: int
SPAN_LEAVE: int
SPAN_GAP: int
SPAN_CALLED: int
SPAN_SUSPENDED: int
SPAN_UNFINISHED: int
SPAN_HAS_GAP: int
THREAD_INTERRUPTED: int
THREAD_LOST: int
WAIT_FOR_NOTHING: int
WAIT_FOR_ITS_LIKE: int  # a stack that would fit, had it moved
WAIT_FOR_ITS_ADDRESS: int
GAP_OVERFLOW: int
GAP_MISSING_CODE: int
GAP_BAD_INSTRUCTION: int
GAP_BAD_PACKET: int
GAP_MISMATCH: int
GAP_UNKNOWN_RETURN: int
BLOCK_ENTRY: int
BLOCK_VAGUE: int
BLOCK_NOWHERE: int
BLOCK_STUB: int
BLOCK_BINDER: int
BLOCK_SAVES: int
BLOCK_SWITCHES: int
STOP_END: int
STOP_FULL: int
STOP_CONTEXT: int
ERRATUM_BDM64: int
ERRATUM_SKD007: int
ERRATUM_SKD022: int
ERRATUM_SKL014: int
ERRATUM_SKZ84: int

_Stretch: TypeAlias = tuple[int, int, int] | tuple[int, int, int, bytes]

class Graph:
    """The blocks of `size` bytes from `origin` in an image, of which `code` has those saved."""

    size: int
    salt: int  # of the image, for the hash of an edge
    is_uncovered: bool  # its edges are left out of bitmaps
    bytes_held: int
    def __init__(self, origin: int, size: int, code: bytes, /) -> None: ...
    def describe(self, offset: int, /) -> _Stretch:
        """For how many bytes the rest holds, the function, and the flags of a block at `offset`.

        Where inlined calls are frames, each Scope of graph.h follows.
        """

    def disassemble(self, offset: int, limit: int, word_bits: int, /) -> tuple[bytes, int, int]:
        """As `x86.scan_block`, for a block that `scan_common_block` does not know."""

class _Host(Protocol):
    def locate(self, address: int, straddling: bool, /) -> tuple[Graph, int]:
        """The graph that holds `address`, and where it starts."""

    def is_filtered_out(self, address: int, /) -> bool: ...

class Flow:
    """Follows one piece of trace, up to the first PSB at or after `limit`. Times are the TSC.

    `pointers` is the file beside the stream, and `spans` has the offset and size of each part of
    the piece in that stream.
    """

    now: int
    system_calls: int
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
        pointers: Buffer = b"",
        spans: Buffer = b"",
    ) -> None: ...
    def run(self, until: int, /) -> int:
        """Go on until the end, until the output is full, or until the time is `until`."""

    def go_on_with(self, data: Buffer, /) -> None:
        """After the end: take up the packets that came next. Tracing must have been off between."""

    def leave_thread(self) -> None: ...
    def forget(self, first: int, last: int, /) -> None:
        """Ask the host again about these addresses."""

    def take(self) -> tuple[bytes, bytes, int]:
        """The records, the mode's bulk data and the instruction count since the last call."""

    def take_coverage(self) -> Counts: ...
    def returns(self) -> tuple[bytes, int, bool, bool]:
        """The stack of compressed returns, and its `borrowed`, `severed` and `wanting`."""

class Counts:
    """How often blocks and edges ran. Its length is how many counters that takes."""

    graphs: dict[int, Graph]  # by id(), as the rows name them
    def __len__(self) -> int: ...
    def update(self, other: Counts, /) -> None: ...
    def rows(self) -> tuple[bytes, bytes]:
        """Each Range and each Edge, of counts.c. One may come twice, with a share of its count."""

    def add_to(self, bitmap: Buffer, /) -> None:
        """Add each edge to its counter."""

class Tally:
    """Counts by function, and with `has_tree` by call path, that stacks add to when cleared."""

    def __init__(self, has_tree: bool, /) -> None: ...
    def take(self) -> tuple[bytes, bytes]:
        """Each Total and each Node, of stacks/tally.h. The first of both stands for no function."""

class Spans:
    """Hears of one stack's frames, and keeps those that pass its filter as events or as rows.

    A position is the thread's instructions, plus its waits of `least_wait` or more if it
    `draws_waits`. `by_time`, it is the nanoseconds since `origin`. Given the `callers` of an
    earlier pass, it opens each of them at the start of the stack that returned to it. Given the
    `marks` that one noted, it spreads the time between each two over their instructions.
    """

    callers: list[list[int]]
    position: int
    too_deep: int
    def __init__(
        self,
        number_of: Callable[[int], int],
        clock: tuple[int, int, int, int, int],
        as_rows: bool = False,
        least: int = 0,
        deepest: int = ...,
        window: tuple[int, int] = ...,
        least_wait: int = 0,
        draws_waits: bool = False,
        by_time: bool = False,
        origin: int = 0,
        callers: list[list[int]] | None = None,
        notes_marks: bool = False,
        marks: bytes = b"",
    ) -> None: ...
    def take_marks(self) -> bytes:
        """Each Mark, of stacks/spans.h."""

    def take(self) -> bytes:
        """Each SpanEvent since the last call, or at the end each SpanRow, of stacks/spans.h."""

    def too_short(self) -> bytes:
        """A word for each class of length: from 0, 1, 2, 5, 10, 20 and so on."""

class Parking:
    """Suspended stacks, for the threads of a survey to share."""

class _StackHost(Protocol):
    def lands_at(self, return_address: int, address: int, /) -> bool:
        """Whether an exception that passes through that call lands at `address`."""

    def handovers(self) -> dict[int, bytes]:
        """By the offset of a branch, the frames that it takes over from another thread."""

class Stack:
    """A thread's whole stack. With `parking` it surveys: it notes its `handovers`."""

    instructions: int
    tsc: int
    state: int
    word_bits: int
    expected: int
    first_was_call: int
    guesses: int
    handovers: dict[int, bytes] | None
    # If it is set, then for each return from the outermost frame: when that began, the address and
    # the function that it returned to, and when the frame of that function is taken to begin.
    callers: list[tuple[int, int, int, int]]
    bytes_held: int
    def __init__(
        self,
        host: _StackHost,
        deepest: int,
        has_pointers: bool,
        tally: Tally | None = None,
        spans: Spans | None = None,
        parking: Parking | None = None,
    ) -> None: ...
    def follow(
        self,
        log: bytes,
        bulk: bytes,
        start: int = 0,
        instructions: int = ...,
        tsc: int = ...,
        patience: int = ...,
    ) -> int:
        """Apply records from `start` on, and give the index of the first that was not.

        It stops at one beyond `instructions`. A survey also stops at a branch after `tsc`, and at a
        stack that no thread has parked: at `start`, only as far as its `patience` goes.
        """

    def move_on(self, instructions: int, tsc: int, /) -> None:
        """The log is done, and its slice had this many instructions."""

    def clear(self) -> None: ...
    def frames(self) -> bytes: ...
    def copy(self, host: _StackHost, /) -> Stack: ...

class Packets:
    """The offset, size, kind, value and detail of each packet."""

    def __init__(self, data: Buffer, errata: int, /) -> None: ...
    def __iter__(self) -> Iterator[tuple[int, int, int, int, int]]: ...

def count_packets(data: Buffer, errata: int, /) -> tuple[bytes, int]:
    """The packets and the bytes of each kind, as pairs of words, and the last TSC."""

def addresses_in(data: Buffer, /) -> tuple[bytes, bytes]:
    """As words, each once: those of TIP and TIP.PGE packets, and those of FUP packets."""

def find_cut(data: Buffer, errata: int, has_branches: bool, /) -> tuple[int, int] | None:
    """The start and the end of the first PSB+ in the midst of running code."""

def scan_common_block(code: bytes, limit: int, /) -> tuple[bytes, int, int] | None:
    """As `x86.scan_block` for 64-bit code, or None unless all of it is of the commonest kinds."""
