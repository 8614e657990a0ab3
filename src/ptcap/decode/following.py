"""Follows the flow through one piece, giving it the right thread and memory at each moment."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

from ptcap.decode import _native as native
from ptcap.decode.code_regions import Region
from ptcap.decode.cpu_quirks import clock_settings, errata
from ptcap.decode.memory import LAST_ADDRESS, NEVER, Memory
from ptcap.decode.model import Function, Gap
from ptcap.decode.pieces import Piece
from ptcap.decode.stream_owners import Owners, Turn

if TYPE_CHECKING:
    from ptcap.reader import Session

RECORD = struct.Struct("<IIQQQQQ")  # Record, of output.h
Record = tuple[int, int, int, int, int, int, int]

RETURN_DEPTH = 64
NO_STOP = (1 << 64) - 1
MOST_CHANGES = 64  # beyond which it is quicker to forget the whole address space

_GAP_KINDS = {
    native.GAP_OVERFLOW: "overflow",
    native.GAP_MISSING_CODE: "missing-code",
    native.GAP_BAD_INSTRUCTION: "bad-instruction",
    native.GAP_BAD_PACKET: "bad-packet",
    native.GAP_MISMATCH: "mismatch",
    native.GAP_UNKNOWN_RETURN: "unknown-return",
}


class Slice(NamedTuple):
    """The output for a stretch of one thread in one address space."""

    tsc: int
    pid: int
    tid: int
    execs: int  # how many address spaces the process has had
    piece: Piece
    is_first: bool  # of its piece
    log: bytes
    bulk: bytes
    instructions: int

    def records(self) -> Iterator[Record]:
        return RECORD.iter_unpack(self.log)


class Returns(NamedTuple):
    """What a piece did to the processor's stack of return addresses."""

    pushed: tuple[int, ...]
    borrowed: int
    severed: bool
    wanting: bool  # it must be decoded again, with the stack from before it

    def after(self, before: tuple[int, ...]) -> tuple[int, ...]:
        kept = () if self.severed else before[: max(len(before) - self.borrowed, 0)]
        return (kept + self.pushed)[-RETURN_DEPTH:]


class Scene:
    """What all the pieces of a session share."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.memory = Memory(session)
        self.owners = Owners(session)

    def time(self, tsc: int) -> int | None:
        return self.session.clock.to_time(tsc) if tsc and self.session.clock else None

    def opening_gap(self, part: Slice, instructions: int) -> Gap | None:
        """The break in the stream just before `part`, if there is one."""
        if part.is_first and part.piece.gap:
            return self._gap(part, part.piece.gap, 0, 0, part.tsc, instructions)
        return None

    def gap(self, part: Slice, record: Record, instructions: int) -> Gap:
        """`instructions` are the thread's before the slice."""
        _, cause, address, position, _, count, tsc = record
        return self._gap(part, _GAP_KINDS[cause], position, address, tsc, instructions + count)

    def _gap(
        self, part: Slice, kind: str, position: int, address: int, tsc: int, count: int
    ) -> Gap:
        time = self.time(tsc)
        mapping = self.session.mapping_at(part.pid, address, time) if address else None
        image = mapping.image if mapping and kind == "missing-code" else None
        kind = "altered" if image and self.memory.is_altered(image) else kind
        stream = self.session.streams[part.piece.stream].file
        place = stream, part.piece.extent.file_offset(position), address or None
        return Gap(kind, part.pid, part.tid, *place, mapping and mapping.filename, time, count)


class _Host:
    """Answers the native flow's questions about the address space that it is in."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.pid = 0
        self.time: int | None = None

    def locate(self, address: int, straddling: bool, /) -> tuple[Region, int]:
        if straddling:
            return self._memory.join(self.pid, self.time, address), address
        return self._memory.locate(self.pid, self.time, address)

    def is_filtered_out(self, address: int, /) -> bool:
        return self._memory.is_filtered_out(self.pid, self.time, address)


class Follower:
    """Iterating decodes the piece. `returns` is the processor's stack at its start."""

    def __init__(self, scene: Scene, piece: Piece, mode: int, returns: tuple[int, ...]) -> None:
        session = scene.session
        self._scene = scene
        self._piece = piece
        self._stream = session.streams[piece.stream]
        self._host = _Host(scene.memory)
        self._turn: Turn | None = None
        self._execs = self._changes = 0
        self._start = piece.tsc
        self._is_first = True
        self.flow = native.Flow(
            data=piece.extent.read(self._stream),
            host=self._host,
            mode=mode,
            limit=piece.size,
            errata=errata(session),
            has_branches=session.config.branch,
            clock=clock_settings(session, piece.reference),
            time=piece.tsc,
            returns=returns,
        )

    def __iter__(self) -> Iterator[Slice]:
        until = 0
        while (stop := self.flow.run(until)) != native.STOP_END:
            if stop == native.STOP_FULL:
                yield self._take()
            else:
                finished, until = self._catch_up()
                if finished:
                    yield finished
        if not self._turn:
            self._catch_up()
        yield self._take()

    @property
    def regions(self) -> dict[int, Region]:
        """Those met so far, by the number that the output has for them."""
        return cast("dict[int, Region]", self.flow.graphs)

    def functions(self) -> dict[int, Function]:
        """By id: at least every function met so far."""
        known: dict[int, Function] = {}
        for names in {region.names for region in self.regions.values()}:
            known |= names.functions
        return known

    def returns(self) -> Returns:
        pushed, borrowed, severed, wanting = self.flow.returns()
        return Returns(tuple(memoryview(pushed).cast("Q")), borrowed, severed, wanting)

    def _take(self) -> Slice:
        assert self._turn
        who = self._turn.pid, self._turn.tid, self._execs
        taken = Slice(self._start, *who, self._piece, self._is_first, *self.flow.take())
        self._start, self._is_first = self.flow.now, False
        return taken

    def _catch_up(self) -> tuple[Slice | None, int]:
        """Move to the flow's time. Gives any slice that this ends, and the next TSC to stop at."""
        flow, host = self.flow, self._host
        time = self._scene.time(flow.now)
        turn, turn_end = self._scene.owners.at(self._stream, time)
        process = self._scene.memory.process(turn.pid)
        moment = NEVER if time is None else time
        execs, changes = bisect_right(process.execs, moment), bisect_right(process.times, moment)

        finished = None
        if self._turn and (turn, execs) != (self._turn, self._execs):
            flow.leave_thread()
            finished = self._take()
        if (turn.pid, execs) != (
            host.pid,
            self._execs,
        ) or not 0 <= changes - self._changes <= MOST_CHANGES:
            flow.forget(0, LAST_ADDRESS)
        else:
            for _, mapping in process.changes[self._changes : changes]:
                if mapping:
                    flow.forget(mapping.addr, min(mapping.end - 1, LAST_ADDRESS))
        host.pid, host.time = turn.pid, time
        self._turn, self._execs, self._changes = turn, execs, changes

        clock = self._scene.session.clock
        coming = [*process.times[changes : changes + 1], *filter(None, [turn_end])]
        if clock and not flow.now:
            return finished, 1
        until = clock.to_tsc(min(coming)) if clock and coming else NO_STOP
        return finished, min(max(until, flow.now + 1), NO_STOP)
