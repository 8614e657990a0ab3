"""Positions in a trace, and a cursor that goes to any of them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import records
from ptcap.decode.following import Follower, SessionContext, Slice
from ptcap.decode.iterators import Instruction, shape_of
from ptcap.decode.model import Function, Gap
from ptcap.decode.schedule import all_pieces, lazily, no_such_thread
from ptcap.decode.stacks.places import Frame, Places
from ptcap.decode.stacks.thread_stack import ENDLESS, ThreadStack
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.decode.code_regions import Region
    from ptcap.decode.pieces import Piece
    from ptcap.reader import Session

PIECE_SIZE = 16 << 10  # from one checkpoint to the next
REMEMBERED_PIECES = 4
REMEMBERED_BLOCKS = 4096


class Position(NamedTuple):
    """The moment at which thread `tid` has run this many `instructions`."""

    tid: int
    instructions: int


class _Checkpoint(NamedTuple):
    """Where a thread's turn in a piece starts. A large stack is kept only now and then."""

    instructions: int
    piece: Piece
    turn: int
    returns: tuple[int, ...]
    stack: ThreadStack | None


class _Checkpoints:
    """One thread's, made as far as they are needed."""

    def __init__(self, context: SessionContext, tid: int) -> None:
        self.made: list[_Checkpoint] = []
        self.gaps: dict[int, Gap] = {}  # by the instructions before them
        self.instructions = 0
        self._steps = self._follow(context, tid)
        self.reach(0)
        if not self.made:
            raise no_such_thread(tid)

    def reach(self, instructions: int) -> int:
        """Make those up to a count. Returns it, or the thread's total if that is less."""
        while self.instructions <= instructions and next(self._steps, False):
            pass
        return min(instructions, self.instructions)

    def index_of(self, instructions: int) -> int:
        return bisect_right(self.made, instructions, key=lambda made: made.instructions) - 1

    def _follow(self, context: SessionContext, tid: int) -> Iterator[bool]:
        wanted = all_pieces(context.session, tid=tid, size=PIECE_SIZE)
        stack, allowance = None, 0
        for part, follower in lazily(context, native.MODE_TOTALS, wanted):
            if part.tid != tid:
                continue
            stack = stack or ThreadStack(context, part)
            if not self.made or self.made[-1][1:3] != (part.piece, part.turn):
                allowance += part.piece.size if part.is_first else 0
                kept = None
                if stack.engine.bytes_held <= allowance:
                    kept, allowance = stack.copy(), allowance - stack.engine.bytes_held
                place = part.piece, part.turn, follower.first_returns
                self.made.append(_Checkpoint(self.instructions, *place, kept))
            for gap in context.gaps(part, self.instructions):
                self.gaps.setdefault(gap.instructions, gap)
            stack.follow(part)
            self.instructions = stack.instructions
            yield True


class Cursor:
    """Stands before one instruction of a thread, or after its last, and moves either way.

    It starts at the beginning of thread `tid`, or of the first. The way to a position is decoded
    once. After that, a seek decodes only from the checkpoint before it.
    """

    def __init__(self, session: Session, *, tid: int | None = None) -> None:
        self._context = context = SessionContext(session)
        self._threads: dict[int, _Checkpoints] = {}
        self._shape_of = lru_cache(REMEMBERED_BLOCKS)(shape_of)

        @lru_cache(REMEMBERED_PIECES)
        def decode(
            piece: Piece, returns: tuple[int, ...], mode: int
        ) -> tuple[list[Slice], dict[int, Region]]:
            follower = Follower(context, piece, mode, returns)
            return list(follower), follower.regions

        self._decode = decode
        self._position = Position(_first_thread(context) if tid is None else tid, 0)
        self.seek(self._position)

    def __repr__(self) -> str:
        return f"<Cursor at {self._position}>"

    @property
    def position(self) -> Position:
        return self._position

    def end(self, tid: int | None = None) -> Position:
        """The position after the last instruction of this thread, or of thread `tid`."""
        tid = self._position.tid if tid is None else tid
        return Position(tid, self._checkpoints(tid).reach(ENDLESS))

    def seek(self, position: Position | int) -> None:
        """Go to a position, or to a count of instructions in this thread."""
        tid, count = (self._position.tid, position) if isinstance(position, int) else position
        if count < 0 or self._checkpoints(tid).reach(count) < count:
            raise UsageError(
                f"thread {tid} has no position {count:,}",
                remedy=f"give one from 0 to {self.end(tid).instructions:,}",
            )
        self._position = Position(tid, count)

    def step(self, count: int = 1) -> bool:
        """Go on by `count` instructions, or back. Stops at an end of the thread, with False."""
        tid, wanted = self._position.tid, self._position.instructions + count
        self._position = Position(tid, self._checkpoints(tid).reach(max(wanted, 0)))
        return self._position.instructions == wanted

    @property
    def gap(self) -> Gap | None:
        """What is unknown between the instruction before this position and the next."""
        return self._checkpoints(self._position.tid).gaps.get(self._position.instructions)

    @property
    def instruction(self) -> Instruction | None:
        """The one that runs next, or None at the end."""
        found = self._next()
        return found[0] if found else None

    @property
    def function(self) -> Function | None:
        """The one whose code holds `instruction`."""
        found = self._next()
        return found[1] if found else None

    def stack(self, *, sources: bool = True) -> list[Frame]:
        """Innermost first. `sources` looks up lines and inlined calls, which takes longer."""
        tid, count = self._position
        checkpoints = self._checkpoints(tid)
        first = last = checkpoints.index_of(count)
        while not (kept := checkpoints.made[first].stack):
            first -= 1
        stack = kept.copy()
        for checkpoint in checkpoints.made[first : last + 1]:
            is_last = checkpoint is checkpoints.made[last]
            end = checkpoint.instructions
            for part in self._slices(
                checkpoint, native.MODE_CALLS if is_last else native.MODE_TOTALS
            )[0]:
                stack.follow(part, count)
                if (end := end + part.instructions) > count:
                    break
        engine, found = stack.engine, self._next()
        places = Places(self._context, stack.pid, found[2] if found else engine.tsc, sources)
        if found:
            return places.stack(stack.frames(), found[0].address, False)
        return places.stack(stack.frames(), *stack.last_place())

    def _checkpoints(self, tid: int) -> _Checkpoints:
        if tid not in self._threads:
            self._threads[tid] = _Checkpoints(self._context, tid)
        return self._threads[tid]

    def _slices(self, checkpoint: _Checkpoint, mode: int) -> tuple[list[Slice], dict[int, Region]]:
        parts, regions = self._decode(checkpoint.piece, checkpoint.returns, mode)
        return [part for part in parts if part.turn == checkpoint.turn], regions

    def _next(self) -> tuple[Instruction, Function, int] | None:
        """With its TSC."""
        tid, count = self._position
        checkpoints = self._checkpoints(tid)
        if count == checkpoints.instructions:
            return None
        checkpoint = checkpoints.made[checkpoints.index_of(count)]
        parts, regions = self._slices(checkpoint, native.MODE_BLOCKS)
        starts = [*accumulate((p.instructions for p in parts), initial=checkpoint.instructions)]
        index = bisect_right(starts, count) - 1
        log, count = parts[index].log, count - starts[index]
        block = records.block_at(log, bisect_right(records.counts_of(log), count) - 1)
        assert isinstance(block, records.BlockRecord)
        shape = self._shape_of(regions[block.graph], block.offset, block.shape)
        *passed, code = shape.codes[: count - block.instructions + 1]
        address, time = block.address + sum(map(len, passed)), self._context.time(block.tsc)
        return Instruction(tid, address, code, shape.word_bits, time), shape.function, block.tsc


def _first_thread(context: SessionContext) -> int:
    wanted = all_pieces(context.session, size=PIECE_SIZE)
    for part, _ in lazily(context, native.MODE_PTWRITES, wanted):
        if part.instructions:
            return part.tid
    raise UsageError("no thread ran any traced code", remedy="`ptcap report` says what is missing")
