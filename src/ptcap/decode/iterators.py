"""What ran, one thing at a time.

Each thread's events are in order. Per-thread streams come one after another, and per-CPU streams
are merged by time. Times are the session's nanoseconds, or None where the trace has none. In a
software trace they include the overhead of tracing.
"""

from __future__ import annotations

import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.code_regions import Region
from ptcap.decode.following import Follower, Scene, Slice
from ptcap.decode.model import Function, Gap
from ptcap.decode.schedule import Progress, all_pieces, lazily, no_such_thread
from ptcap.decode.stack import Stack

if TYPE_CHECKING:
    from ptcap.reader import Session

REMEMBERED_BLOCKS = 1 << 16
# The gaps that can hide a PTWRITE. Missing code does not.
_LOSSES = (native.GAP_OVERFLOW, native.GAP_BAD_PACKET)


class Instruction(NamedTuple):
    """`code` is its bytes, and `word_bits` the processor's mode: 16, 32 or 64."""

    tid: int
    address: int
    code: bytes
    word_bits: int
    time: int | None

    @property
    def text(self) -> str:
        """Its disassembly, in Intel's syntax."""
        return x86.as_text(self.code, self.address, self.word_bits)


class Block(NamedTuple):
    """Instructions that ran in a row, with no branch before the last.

    `offset` is in the function's image. An interrupt or a PSB can split a block in two.
    """

    tid: int
    address: int
    size: int
    instructions: int
    function: Function
    offset: int
    time: int | None


class Enter(NamedTuple):
    """A frame opens, `depth` frames above the outermost. `instructions` counts the thread's so far.

    `called` is false where the function was found running, as at the start of a trace.
    """

    pid: int
    tid: int
    function: Function
    depth: int
    time: int | None
    instructions: int
    called: bool


class Leave(NamedTuple):
    """The newest frame closes: by a return, a tail call, unwinding, or the end of the trace."""

    pid: int
    tid: int
    function: Function
    depth: int
    time: int | None
    instructions: int


class Ptwrite(NamedTuple):
    """A PTWRITE instruction wrote `size` bytes. Its `address` may be unknown."""

    tid: int
    value: int
    size: int
    address: int | None
    time: int | None


def addresses(session: Session, *, tid: int | None = None) -> dict[int, array[int]]:
    """The address of every instruction decoded, by thread, at 8 bytes each. Gaps leave no mark."""
    if damage := session.checksums.damage():
        warnings.warn(f"{session.path} is damaged: {damage[0].message}", stacklevel=2)
    flows: dict[int, array[int]] = {}
    for part, *_ in slices(Scene(session), native.MODE_ADDRESSES, tid):
        if part.bulk:
            flows.setdefault(part.tid, array("Q")).frombytes(part.bulk)
    return flows


def instructions(session: Session, *, tid: int | None = None) -> Iterator[Instruction | Gap]:
    """Every instruction. One with a REP prefix counts once."""
    for event in _block_records(session, tid):
        if isinstance(event, Gap):
            yield event
            continue
        thread, address, (codes, word_bits, *_), time = event
        for code in codes:
            yield Instruction(thread, address, code, word_bits, time)
            address += len(code)


def blocks(session: Session, *, tid: int | None = None) -> Iterator[Block | Gap]:
    """Every block."""
    for event in _block_records(session, tid):
        if isinstance(event, Gap):
            yield event
        else:
            thread, address, (codes, _, size, function, offset), time = event
            yield Block(thread, address, size, len(codes), function, offset, time)


def ptwrites(session: Session, *, tid: int | None = None) -> Iterator[Ptwrite | Gap]:
    """Every value that PTWRITE wrote. They need neither branch tracing nor the code."""
    scene = Scene(session)
    for part, _, ran, gap in slices(scene, native.MODE_PTWRITES, tid):
        yield from gap
        for record in part.records():
            kind, detail, address, value, _, _, tsc = record
            if kind == native.RECORD_PTWRITE:
                yield Ptwrite(part.tid, value, detail, address or None, scene.time(tsc))
            elif detail in _LOSSES:
                yield scene.gap(part, record, ran)


def calls(
    session: Session, *, tid: int | None = None, progress: Progress | None = None
) -> Iterator[Enter | Leave | Gap]:
    """Every frame that opens and closes. Each `Enter` has its `Leave`, properly nested."""
    scene = Scene(session)
    events: list[Enter | Leave | Gap] = []
    names: dict[int, Function] = {}
    stacks: dict[int, _Narrator] = {}
    for part, follower, ran, gap in slices(scene, native.MODE_CALLS, tid, progress):
        if part.tid not in stacks:
            stacks[part.tid] = _Narrator(part.tid, names, events)
        stack = stacks[part.tid]
        stack.begin(part)
        stack.pid = part.pid
        events += gap
        last_tsc = 0
        for record in part.records():
            kind, flags, address, function, other, count, tsc = record
            if tsc != last_tsc:
                last_tsc, stack.time = tsc, max(scene.time(tsc) or 0, stack.time or 0) or None
            stack.instructions = ran + count
            if kind == native.RECORD_GAP:
                events.append(scene.gap(part, record, ran))
            elif function and function not in names:
                names |= follower.functions()
            stack.transfer(kind, flags, address, function, other)
        stack.instructions = ran + part.instructions
        yield from events
        events.clear()
    for stack in stacks.values():
        stack.clear()
    yield from events


class _Narrator(Stack):
    def __init__(
        self, tid: int, names: dict[int, Function], events: list[Enter | Leave | Gap]
    ) -> None:
        super().__init__()
        self.pid = self.tid = tid
        self.time: int | None = None
        self.instructions = 0
        self._names = names
        self._events = events

    def entered(self, function: int, called: bool) -> None:
        depth = len(self.functions) - 1
        fields = (
            self.pid,
            self.tid,
            self._names[function],
            depth,
            self.time,
            self.instructions,
            called,
        )
        self._events.append(tuple.__new__(Enter, fields))

    def left(self, function: int) -> None:
        depth = len(self.functions)
        fields = self.pid, self.tid, self._names[function], depth, self.time, self.instructions
        self._events.append(tuple.__new__(Leave, fields))


class BlockShape(NamedTuple):
    codes: list[bytes]
    word_bits: int
    size: int
    function: Function
    offset: int


def shape_of(region: Region, offset: int, detail: int) -> BlockShape:
    """What a BLOCK record stands for."""
    word_bits, count = divmod(detail, 1 << 16)
    codes = region.instructions(offset, count, word_bits)
    size = sum(map(len, codes))
    return BlockShape(codes, word_bits, size, region.function_at(offset), region.offset + offset)


def _block_records(
    session: Session, tid: int | None
) -> Iterator[tuple[int, int, BlockShape, int | None] | Gap]:
    scene, shape = Scene(session), lru_cache(REMEMBERED_BLOCKS)(shape_of)
    for part, follower, ran, gap in slices(scene, native.MODE_BLOCKS, tid):
        yield from gap
        regions, last_tsc, time = follower.regions, 0, None
        for record in part.records():
            kind, detail, address, graph, offset, _, tsc = record
            if kind == native.RECORD_GAP:
                yield scene.gap(part, record, ran)
                continue
            if tsc != last_tsc:
                last_tsc, time = tsc, scene.time(tsc)
            yield part.tid, address, shape(regions[graph], offset, detail), time


def slices(
    scene: Scene, mode: int, tid: int | None, progress: Progress | None = None
) -> Iterator[tuple[Slice, Follower, int, list[Gap]]]:
    """Each slice, with its thread's instructions before it and any gap just before it."""
    wanted = all_pieces(scene.session, tid=tid)
    ran: Counter[int] = Counter()
    done, total = 0, sum(piece.size for piece in wanted)
    for part, follower in lazily(scene, mode, wanted):
        if progress and part.is_first:
            progress(done, total)
            done += part.piece.size
        if tid in (None, part.tid):
            gap = scene.opening_gap(part, ran[part.tid])
            yield part, follower, ran[part.tid], [gap] if gap else []
            ran[part.tid] += part.instructions
    if tid is not None and tid not in ran:
        raise no_such_thread(tid)
