"""One thread's call stack. The rules are in native/stacks/, and every view reads them from here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ptcap.decode import _native as native
from ptcap.decode.records import StackFrame, frames_in

if TYPE_CHECKING:
    from ptcap.decode.following import SessionContext, Slice
    from ptcap.decode.model import Function

# A deeper stack is dropped, and built up again. 8 MiB of stack hold half as many frames.
MAX_DEPTH = 1 << 20
ENDLESS = (1 << 64) - 1


class _Host:
    """Answers the native stack's questions about the slice that it is in."""

    def __init__(self, context: SessionContext) -> None:
        self._context = context
        self.pid = self.tid = self.execs = self.tsc = 0
        self._landings: dict[tuple[int, ...], bool] = {}

    def lands_at(self, return_address: int, address: int, /) -> bool:
        if (key := (self.pid, self.execs, return_address, address)) not in self._landings:
            self._landings[key] = self._lands_at(return_address, address)
        return self._landings[key]

    def _lands_at(self, return_address: int, address: int) -> bool:
        from ptcap.decode.stacks.landing_pads import landing_pad

        context = self._context
        call = max(return_address - 1, 0)
        region, start = context.memory.locate(self.pid, context.time(self.tsc), call)
        file = context.file(region.names.image)
        linked = file.address_of(region.offset + call - start) if file else None
        if not file or linked is None:
            return False
        return landing_pad(file.elf, linked) == linked + address - call

    def handovers(self) -> dict[int, bytes]:
        from ptcap.decode.stacks.handovers import survey

        known = self._context.handovers
        if self.pid not in known:
            known[self.pid] = survey(self._context, self.pid)
        return known[self.pid].get(self.tid, {})


class ThreadStack:
    """Follows a thread's slices. It counts into `tally`, and tells `spans` of each frame."""

    def __init__(
        self,
        context: SessionContext,
        first: Slice,
        tally: native.Tally | None = None,
        spans: native.Spans | None = None,
        parking: native.Parking | None = None,
    ) -> None:
        self._context = context
        self._host = _Host(context)
        has_pointers = context.pointer_file(first.piece.stream) is not None
        self.engine = native.Stack(self._host, MAX_DEPTH, has_pointers, tally, spans, parking)
        self.pid = first.pid
        self._space = first.pid, first.execs
        self._runs: dict[int, int] = {}

    @property
    def instructions(self) -> int:
        return self.engine.instructions

    def frames(self) -> list[StackFrame]:
        """Outermost first."""
        return frames_in(self.engine.frames())

    def last_place(self) -> tuple[int, bool]:
        """Where tracing stopped, or 0, and whether the instruction before that ran last."""
        state = self.engine.state
        address = 0 if state == native.THREAD_LOST else self.engine.expected
        return address, state != native.THREAD_INTERRUPTED

    def begin(self, part: Slice) -> bool:
        """Start afresh after an exec, or after a break in the stream. Says whether it did."""
        piece, space, host = part.piece, (part.pid, part.execs), self._host
        is_fresh = self._space != space or self._runs.get(piece.stream, piece.run) != piece.run
        if is_fresh:
            self.engine.clear()
            self._runs.clear()
        self._space, self._runs[piece.stream], self.pid = space, piece.run, part.pid
        host.pid, host.tid, host.execs, host.tsc = part.pid, part.tid, part.execs, part.tsc
        return is_fresh

    def follow(self, part: Slice, until: int = ENDLESS) -> None:
        """Go through a slice, or only as far as the instruction with the number `until`."""
        self.begin(part)
        end = self.instructions + part.instructions
        self.engine.follow(part.log, part.bulk, instructions=until)
        if end <= until:
            self.engine.move_on(part.instructions, 0)

    def copy(self) -> ThreadStack:
        """One that has the same frames, and counts nothing."""
        other = object.__new__(ThreadStack)
        vars(other).update(vars(self), _runs=dict(self._runs), _host=_Host(self._context))
        other.engine = self.engine.copy(other._host)
        return other


class FunctionNumbers:
    """Numbers the functions that are `wanted` as spans meet them."""

    def __init__(
        self, context: SessionContext, wanted: Callable[[Function], bool] | None = None
    ) -> None:
        self.functions: list[Function] = []
        self._context = context
        self._wanted = wanted
        self._numbers: dict[Function, int] = {}

    def __call__(self, function_id: int) -> int:
        function = self._context.function(function_id)
        if function not in self._numbers:
            is_wanted = not self._wanted or self._wanted(function)
            self._numbers[function] = len(self.functions) if is_wanted else native.SPAN_UNWANTED
            self.functions += [function] * bool(is_wanted)
        return self._numbers[function]

    @property
    def clock(self) -> tuple[int, int, int, int, int]:
        """The session's, as spans take it."""
        return self._context.session.clock or (0, 0, 0, 0, 0)
