"""Each thread's way through the trace, with checkpoints from which any part is decoded again."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import records
from ptcap.decode.following import Follower, SessionContext, Slice
from ptcap.decode.iterators import BlockShape, shape_of
from ptcap.decode.schedule import all_pieces, lazily, no_such_thread
from ptcap.decode.stacks.thread_stack import ThreadStack

if TYPE_CHECKING:
    from ptcap.decode.code_regions import Region
    from ptcap.decode.model import Gap
    from ptcap.decode.pieces import Piece

REMEMBERED_PIECES = 4
REMEMBERED_STACKS = 4
REMEMBERED_BLOCKS = 4096


class Checkpoint(NamedTuple):
    """Where a thread's turn in a piece starts. A large stack is kept only now and then."""

    instructions: int
    piece: Piece
    turn: int
    returns: tuple[int, ...]
    stack: ThreadStack | None
    tsc: int
    space: tuple[int, int]  # its process, and how many address spaces that has had


class Log(NamedTuple):
    """The records of a slice, with its thread's `instructions` before it."""

    instructions: int
    part: Slice
    regions: dict[int, Region]


class BlockRun(NamedTuple):
    """One time that a block ran, with its thread's `instructions` before it."""

    instructions: int
    address: int
    shape: BlockShape
    tsc: int


class Trails:
    """Those of a session, with a checkpoint every `size` bytes of trace."""

    def __init__(self, context: SessionContext, size: int) -> None:
        self.context = context
        self.shape_of = lru_cache(REMEMBERED_BLOCKS)(shape_of)
        self._size = size
        self._trails: dict[int, Trail] = {}
        is_shared = any(stream.tid is None for stream in context.session.streams)
        self._shared = self._follow(None) if is_shared else None  # one pass serves all threads

        @lru_cache(REMEMBERED_PIECES)
        def decode(
            piece: Piece, returns: tuple[int, ...], mode: int
        ) -> tuple[list[Slice], dict[int, Region]]:
            follower = Follower(context, piece, mode, returns)
            return list(follower), follower.regions

        @lru_cache(REMEMBERED_STACKS)
        def stack(trail: Trail, index: int) -> ThreadStack:
            return trail.rebuild_stack(index)

        self.decode, self.stack = decode, stack

    def of(self, tid: int) -> Trail:
        """Raises UsageError if the trace lacks the thread."""
        trail = self._trail(tid)
        trail.reach(0)
        if not trail.checkpoints:
            raise no_such_thread(tid)
        return trail

    def threads(self) -> list[int]:
        """Those that have a stream, or a turn in one."""
        if not self._shared:
            return sorted({stream.tid or 0 for stream in self.context.session.streams})
        for _ in self._shared:
            pass
        return sorted(tid for tid, trail in self._trails.items() if trail.instructions)

    def _trail(self, tid: int) -> Trail:
        if tid not in self._trails:
            self._trails[tid] = Trail(self, self._shared or self._follow(tid))
        return self._trails[tid]

    def _follow(self, tid: int | None) -> Iterator[bool]:
        wanted = all_pieces(self.context.session, tid=tid, size=self._size)
        openings = {(piece.stream, piece.run): piece for piece in wanted if piece.gap}
        for part, follower in lazily(self.context, native.MODE_TOTALS, wanted):
            if tid in (None, part.tid):
                opening = openings.get((part.piece.stream, part.piece.run))
                self._trail(part.tid).extend(part, follower.first_returns, opening)
                yield True


class Trail:
    """One thread's. Its checkpoints are made as far as they are needed."""

    def __init__(self, trails: Trails, steps: Iterator[bool]) -> None:
        self.checkpoints: list[Checkpoint] = []
        self.gaps: dict[int, Gap] = {}  # by the instructions before them
        self.callers: list[tuple[int, int, int, int]] = []  # as a native stack gives them
        self.instructions = 0
        self._trails, self._steps = trails, steps
        self._stack: ThreadStack | None = None
        self._allowance = 0
        self._openings: set[Piece] = set()

    def extend(self, part: Slice, returns: tuple[int, ...], opening: Piece | None) -> None:
        """`opening` is the piece after the last break in the stream, if there was one."""
        context = self._trails.context
        if not self._stack:
            self._stack = ThreadStack(context, part)
            self._stack.engine.callers = self.callers
        stack = self._stack
        if not self.checkpoints or self.checkpoints[-1][1:3] != (part.piece, part.turn):
            self._allowance += part.piece.size if part.is_first else 0
            kept = None
            if stack.engine.bytes_held <= self._allowance:
                kept = stack.copy()
                self._allowance -= stack.engine.bytes_held
            place = part.piece, part.turn, returns
            facts = part.tsc, (part.pid, part.execs)
            self.checkpoints.append(Checkpoint(self.instructions, *place, kept, *facts))
        told = part
        if opening and opening not in self._openings:  # any thread may have run in that break
            self._openings.add(opening)
            told = part._replace(piece=opening, is_first=True, log=b"")
        for gap in (*context.gaps(told, self.instructions), *context.gaps(part, self.instructions)):
            self.gaps.setdefault(gap.instructions, gap)
        stack.follow(part)
        self.instructions = stack.instructions

    def reach(self, instructions: int) -> int:
        """Make those up to a count. Returns it, or the thread's total if that is less."""
        while self.instructions <= instructions and next(self._steps, False):
            pass
        return min(instructions, self.instructions)

    def index_of(self, instructions: int) -> int:
        """The checkpoint before the instruction with this number."""
        return bisect_right(self.checkpoints, instructions, key=lambda at: at.instructions) - 1

    def logs(self, index: int, mode: int) -> list[Log]:
        """From a checkpoint to the next."""
        checkpoint = self.checkpoints[index]
        parts, regions = self._trails.decode(checkpoint.piece, checkpoint.returns, mode)
        logs, count = [], checkpoint.instructions
        for part in parts:
            if part.turn == checkpoint.turn:
                logs.append(Log(count, part, regions))
                count += part.instructions
        return logs

    def block(self, log: Log, row: int) -> BlockRun | None:
        """None for the record of a gap."""
        record = records.block_at(log.part.log, row)
        if not isinstance(record, records.BlockRecord):
            return None
        shape = self._trails.shape_of(log.regions[record.graph], record.offset, record.shape)
        return BlockRun(log.instructions + record.instructions, record.address, shape, record.tsc)

    def block_at(self, count: int) -> BlockRun:
        """The one that holds the instruction with this number."""
        logs = self.logs(self.index_of(count), native.MODE_BLOCKS)
        log = logs[bisect_right(logs, count, key=lambda log: log.instructions) - 1]
        row = bisect_right(records.counts_of(log.part.log), count - log.instructions) - 1
        block = self.block(log, row)
        assert block
        return block

    def stack_at(self, count: int) -> ThreadStack:
        """Before the instruction with this number."""
        index = self.index_of(count)
        stack = (self.checkpoints[index].stack or self._trails.stack(self, index)).copy()
        for log in self.logs(index, native.MODE_CALLS):
            if log.instructions <= count:
                stack.follow(log.part, count)
        return stack

    def rebuild_stack(self, index: int) -> ThreadStack:
        """That of a checkpoint that has none."""
        first = index
        while not (kept := self.checkpoints[first].stack):
            first -= 1
        stack = kept.copy()
        for earlier in range(first, index):
            for log in self.logs(earlier, native.MODE_TOTALS):
                stack.follow(log.part)
        return stack
