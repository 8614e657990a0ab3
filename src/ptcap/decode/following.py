"""Follows the flow through one piece, giving it the right thread and memory at each moment."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ptcap.decode import _native as native
from ptcap.decode.code_regions import Names, Region
from ptcap.decode.cpu_quirks import clock_settings, errata
from ptcap.decode.image_files import ImageFile, open_image
from ptcap.decode.memory import LAST_ADDRESS, NEVER, Memory
from ptcap.decode.model import Function, Gap, Gaps, Image
from ptcap.decode.pieces import Piece, Windows
from ptcap.decode.records import GapRecord, gaps_in
from ptcap.decode.stacks.inlined import InlinedRegion
from ptcap.decode.stream_owners import Owners, Turn
from ptcap.reader.files import open_regular, view_of
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.reader import Session

_SPAN = struct.Struct("<QQ")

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
    turn: int  # how often the thread or the address space has changed in the piece
    log: bytes
    bulk: bytes
    instructions: int


class Returns(NamedTuple):
    """What a piece did to the processor's stack of return addresses."""

    pushed: tuple[int, ...]
    borrowed: int
    severed: bool
    wanting: bool  # it must be decoded again, with the stack from before it

    def after(self, before: tuple[int, ...]) -> tuple[int, ...]:
        kept = () if self.severed else before[: max(len(before) - self.borrowed, 0)]
        return (kept + self.pushed)[-RETURN_DEPTH:]


class SessionContext:
    """What all the pieces of a session share.

    With `inline`, inlined calls are frames. With a `tail`, only that much of each stream is read.
    """

    def __init__(self, session: Session, *, inline: bool = False, tail: int | None = None) -> None:
        self.session = session
        self.inline, self.tail = inline, tail
        self.memory = Memory(session)
        self.owners = Owners(session)
        self.functions: dict[int, Function] = {}
        self.handovers: dict[int, dict[int, dict[int, bytes]]] = {}  # each process's survey
        self._pointer_files: dict[int, Path | None] = {}
        self._windows = Windows()
        self._names: set[Names] = set()
        self._inlined: dict[Region, InlinedRegion] = {}
        self._files: dict[Image, ImageFile | None] = {}

    def graph_of(self, region: Region) -> Region | InlinedRegion:
        """What a flow follows for this code."""
        self._names.add(region.names)
        if not self.inline:
            return region
        if region not in self._inlined:
            self._inlined[region] = InlinedRegion(region, self.file(region.names.image))
        return self._inlined[region]

    def locate(self, pid: int, time: int | None, address: int) -> tuple[native.Graph, int]:
        region, start = self.memory.locate(pid, time, address)
        return self.graph_of(region), start

    def function(self, function: int) -> Function:
        """By id: one that was met in this process, or that `functions` was given."""
        if function not in self.functions:
            owners: list[Names | InlinedRegion] = [*self._names, *self._inlined.values()]
            return next(
                known.functions[function] for known in owners if function in known.functions
            )
        return self.functions[function]

    def file(self, image: Image) -> ImageFile | None:
        if image not in self._files:
            self._files[image] = open_image(self.session, image)
        return self._files[image]

    def pointer_file(self, stream: int) -> Path | None:
        """The stack pointers beside a stream, if it has any and they are intact."""
        if stream not in self._pointer_files:
            session = self.session
            name = session.streams[stream].file.removesuffix(".pt") + layout.POINTERS
            path = None if session.is_hardware else session.file(name)
            is_sound = (
                path and name in session.checksums.names and not session.checksums.damage_to(name)
            )
            self._pointer_files[stream] = path if is_sound else None
        return self._pointer_files[stream]

    def flow_inputs(self, piece: Piece, mode: int) -> dict[str, Any]:
        """What a flow takes from the session, as its keywords."""
        session = self.session
        pointers = None if mode == native.MODE_COVERAGE else self.pointer_file(piece.stream)
        return {
            "data": piece.extent.read(session.streams[piece.stream], self._windows),
            "limit": piece.size,
            "errata": errata(session),
            "has_branches": session.config.branch,
            "clock": clock_settings(session, piece.reference),
            "time": piece.tsc,
            "pointers": _mapped(pointers),
            "spans": b"".join(_SPAN.pack(*span) for span in piece.extent.spans),
        }

    def time(self, tsc: int) -> int | None:
        return self.session.clock.to_time(tsc) if tsc and self.session.clock else None

    def opening_gap(self, part: Slice, instructions: int) -> Gap | None:
        """The break in the stream just before `part`, if there is one."""
        if part.is_first and part.piece.gap:
            return self._gap(part, part.piece.gap, 0, 0, part.tsc, instructions)
        return None

    def gap(self, part: Slice, record: GapRecord, instructions: int) -> Gap:
        """`instructions` are the thread's before the slice."""
        cause, address, position, count, tsc = record
        return self._gap(part, _GAP_KINDS[cause], position, address, tsc, instructions + count)

    def gaps(self, part: Slice, instructions: int) -> Iterator[Gap]:
        """All that come just before `part` or within it."""
        if gap := self.opening_gap(part, instructions):
            yield gap
        for record in gaps_in(part.log):
            yield self.gap(part, record, instructions)

    def add_gaps(self, part: Slice, instructions: int, gaps: Gaps) -> None:
        for gap in self.gaps(part, instructions):
            gaps.add(gap)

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


def _mapped(path: Path | None) -> bytes | memoryview:
    if not path:
        return b""
    with open_regular(path) as file:
        return view_of(file.fileno())


class _Host:
    """Answers the native flow's questions about the address space that it is in."""

    def __init__(self, context: SessionContext) -> None:
        self._context, self._memory = context, context.memory
        self.pid = 0
        self.time: int | None = None

    def locate(self, address: int, straddling: bool, /) -> tuple[native.Graph, int]:
        if straddling:
            return self._context.graph_of(self._memory.join(self.pid, self.time, address)), address
        return self._context.locate(self.pid, self.time, address)

    def is_filtered_out(self, address: int, /) -> bool:
        return self._memory.is_filtered_out(self.pid, self.time, address)


class Follower:
    """Iterating decodes the piece. `returns` is the processor's stack at its start."""

    def __init__(
        self, context: SessionContext, piece: Piece, mode: int, returns: tuple[int, ...]
    ) -> None:
        self._context = context
        self._piece = piece
        self._stream = context.session.streams[piece.stream]
        self._host = _Host(context)
        self._turn: Turn | None = None
        self._execs = self._changes = self._turns = 0
        self.first_returns = returns
        self._start = piece.tsc
        self._is_first = True
        inputs = context.flow_inputs(piece, mode)
        self.flow = native.Flow(host=self._host, mode=mode, returns=returns, **inputs)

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
        for graph in self.flow.graphs.values():
            known |= graph.functions if isinstance(graph, InlinedRegion) else {}
        return known

    def returns(self) -> Returns:
        pushed, borrowed, severed, wanting = self.flow.returns()
        return Returns(tuple(memoryview(pushed).cast("Q")), borrowed, severed, wanting)

    def _take(self) -> Slice:
        assert self._turn
        who = self._turn.pid, self._turn.tid, self._execs
        place = self._piece, self._is_first, self._turns
        taken = Slice(self._start, *who, *place, *self.flow.take())
        self._start, self._is_first = self.flow.now, False
        return taken

    def _catch_up(self) -> tuple[Slice | None, int]:
        """Move to the flow's time. Gives any slice that this ends, and the next TSC to stop at."""
        flow, host = self.flow, self._host
        time = self._context.time(flow.now)
        turn, turn_end = self._context.owners.at(self._stream, time)
        process = self._context.memory.process(turn.pid)
        moment = NEVER if time is None else time
        execs, changes = bisect_right(process.execs, moment), bisect_right(process.times, moment)

        finished = None
        if self._turn and (turn, execs) != (self._turn, self._execs):
            flow.leave_thread()
            finished = self._take()
            self._turns += 1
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

        clock = self._context.session.clock
        coming = [*process.times[changes : changes + 1], *filter(None, [turn_end])]
        if clock and not flow.now:
            return finished, 1
        until = clock.to_tsc(min(coming)) if clock and coming else NO_STOP
        return finished, min(max(until, flow.now + 1), NO_STOP)
