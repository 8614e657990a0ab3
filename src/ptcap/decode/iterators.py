"""What ran, one thing at a time.

Each thread's events are in order. Per-thread streams come one after another, and per-CPU streams
are merged by time. Times are the session's nanoseconds, or None where the trace has none. In a
software trace they include the overhead of tracing.
"""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.code_regions import Region
from ptcap.decode.following import SessionContext
from ptcap.decode.model import Function, Gap
from ptcap.decode.records import RECORD, PtwriteRecord, gap_at, ptwrites_in
from ptcap.decode.schedule import slices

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


class Ptwrite(NamedTuple):
    """A PTWRITE instruction wrote `size` bytes. Its `address` may be unknown."""

    tid: int
    value: int
    size: int
    address: int | None
    time: int | None


def addresses(session: Session, *, tid: int | None = None) -> dict[int, array[int]]:
    """The address of every instruction decoded, by thread, at 8 bytes each. Gaps leave no mark.

    It warns if the session was altered.
    """
    if damage := session.checksums.damage():
        warnings.warn(f"{session.path} is damaged: {damage[0].message}", stacklevel=2)
    flows: dict[int, array[int]] = {}
    for part, *_ in slices(SessionContext(session), native.MODE_ADDRESSES, tid):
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
    context = SessionContext(session)
    for part, _, ran, gap in slices(context, native.MODE_PTWRITES, tid):
        yield from gap
        for record in ptwrites_in(part.log):
            if isinstance(record, PtwriteRecord):
                size, address, value, tsc = record
                yield Ptwrite(part.tid, value, size, address or None, context.time(tsc))
            elif record.cause in _LOSSES:
                yield context.gap(part, record, ran)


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
    context, shape = SessionContext(session), lru_cache(REMEMBERED_BLOCKS)(shape_of)
    for part, follower, ran, gap in slices(context, native.MODE_BLOCKS, tid):
        yield from gap
        regions, last_tsc, time = follower.regions, 0, None
        # The fields of a BlockRecord, without the cost of making one.
        for index, record in enumerate(RECORD.iter_unpack(part.log)):
            kind, detail, address, graph, offset, _, tsc = record
            if kind == native.RECORD_GAP:
                yield context.gap(part, gap_at(part.log, index), ran)
                continue
            if tsc != last_tsc:
                last_tsc, time = tsc, context.time(tsc)
            yield part.tid, address, shape(regions[graph], offset, detail), time
