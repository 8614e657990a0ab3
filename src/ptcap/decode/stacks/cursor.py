"""Positions in a trace, and a cursor that goes to any of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import SessionContext
from ptcap.decode.iterators import Instruction
from ptcap.decode.model import Function, Gap
from ptcap.decode.schedule import all_pieces, lazily
from ptcap.decode.stacks.places import Frame, Places
from ptcap.decode.stacks.thread_stack import ENDLESS
from ptcap.decode.stacks.trails import Trails
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.reader import Session

PIECE_SIZE = 16 << 10  # from one checkpoint to the next


class Position(NamedTuple):
    """The moment at which thread `tid` has run this many `instructions`."""

    tid: int
    instructions: int


class Cursor:
    """Stands before one instruction of a thread, or after its last, and moves either way.

    It starts at the beginning of thread `tid`, or of the first. The way to a position is decoded
    once. After that, a seek decodes only from the checkpoint before it, of which there is one
    for every 16 KiB of trace. A position that the trace lacks raises `UsageError`.
    """

    def __init__(self, session: Session, *, tid: int | None = None) -> None:
        self._context = context = SessionContext(session)
        self._trail = Trails(context, PIECE_SIZE).of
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
        return Position(tid, self._trail(tid).reach(ENDLESS))

    def seek(self, position: Position | int) -> None:
        """Go to a position, or to a count of instructions in this thread."""
        tid, count = (self._position.tid, position) if isinstance(position, int) else position
        if count < 0 or self._trail(tid).reach(count) < count:
            raise UsageError(
                f"thread {tid} has no position {count:,}",
                remedy=f"give one from 0 to {self.end(tid).instructions:,}",
            )
        self._position = Position(tid, count)

    def step(self, count: int = 1) -> bool:
        """Go on by `count` instructions, or back. Stops at an end of the thread, with False."""
        tid, wanted = self._position.tid, self._position.instructions + count
        self._position = Position(tid, self._trail(tid).reach(max(wanted, 0)))
        return self._position.instructions == wanted

    @property
    def gap(self) -> Gap | None:
        """What is unknown between the instruction before this position and the next."""
        return self._trail(self._position.tid).gaps.get(self._position.instructions)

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
        stack = self._trail(tid).stack_at(count)
        engine, found = stack.engine, self._next()
        places = Places(self._context, stack.pid, found[2] if found else engine.tsc, sources)
        if found:
            return places.stack(stack.frames(), found[0].address, False)
        return places.stack(stack.frames(), *stack.last_place())

    def _next(self) -> tuple[Instruction, Function, int] | None:
        """With its TSC."""
        tid, count = self._position
        if count == self._trail(tid).instructions:
            return None
        block = self._trail(tid).block_at(count)
        *passed, code = block.shape.codes[: count - block.instructions + 1]
        address, time = block.address + sum(map(len, passed)), self._context.time(block.tsc)
        instruction = Instruction(tid, address, code, block.shape.word_bits, time)
        return instruction, block.shape.function, block.tsc


def _first_thread(context: SessionContext) -> int:
    wanted = all_pieces(context.session, size=PIECE_SIZE)
    for part, _ in lazily(context, native.MODE_PTWRITES, wanted):
        if part.instructions:
            return part.tid
    raise UsageError("no thread ran any traced code", remedy="`ptcap report` says what is missing")
