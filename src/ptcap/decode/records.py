"""What the native flow and stacks write, as typed values. The headers in native/ say the same."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ptcap.decode import _native as native

RECORD = struct.Struct("<IIQQQQQ")  # Record, of record.h
FRAME = struct.Struct("<QQQQQIIIIHHBB2x")  # Frame, of stacks/stack.h
SPAN_EVENT = struct.Struct("<4q4Q")  # SpanEvent, of stacks/spans.h
SCOPE = struct.Struct("<3Q")  # Scope, of graph.h


class GapRecord(NamedTuple):
    """`instructions`, here and below, are those of the slice before it."""

    cause: int
    address: int
    offset: int  # in the piece
    instructions: int
    tsc: int


class BlockRecord(NamedTuple):
    shape: int  # instructions | word bits << 16
    address: int
    graph: int
    offset: int  # in the graph
    instructions: int
    tsc: int


class PtwriteRecord(NamedTuple):
    size: int
    address: int
    value: int
    tsc: int


class StackFrame(NamedTuple):
    """`return_address` is also the place of a tail call, and is 0 where it is unknown."""

    function: int
    return_address: int
    kind: int
    is_guess: bool
    began: int  # the number of its first instruction, from 1


def gap_at(log: bytes, index: int) -> GapRecord:
    _, cause, address, offset, _, count, tsc = RECORD.unpack_from(log, index * RECORD.size)
    return GapRecord(cause, address, offset, count, tsc)


def gaps_in(log: bytes) -> Iterator[GapRecord]:
    kinds, index = log[:: RECORD.size], -1
    while (index := kinds.find(native.RECORD_GAP, index + 1)) >= 0:
        yield gap_at(log, index)


def suspensions_at(log: bytes, address: int) -> Iterator[int]:
    """The records at which tracing stopped, to go on at `address`."""
    kinds, addresses, index = log[:: RECORD.size], addresses_of(log), -1
    while (index := kinds.find(native.RECORD_SUSPEND, index + 1)) >= 0:
        if addresses[index] == address:
            yield index


def block_at(log: bytes, index: int) -> BlockRecord | GapRecord:
    kind, *fields = RECORD.unpack_from(log, index * RECORD.size)
    return BlockRecord(*fields) if kind == native.RECORD_BLOCK else gap_at(log, index)


def ptwrites_in(log: bytes) -> Iterator[PtwriteRecord | GapRecord]:
    for index, (kind, size, address, value, _, _, tsc) in enumerate(RECORD.iter_unpack(log)):
        is_gap = kind == native.RECORD_GAP
        yield gap_at(log, index) if is_gap else PtwriteRecord(size, address, value, tsc)


def counts_of(log: bytes) -> memoryview:
    """The `instructions` of each record."""
    return memoryview(log).cast("Q")[4::6]


def addresses_of(log: bytes) -> memoryview:
    """The `address` of each record."""
    return memoryview(log).cast("Q")[1::6]


def times_of(log: bytes) -> memoryview:
    """The TSC of each record."""
    return memoryview(log).cast("Q")[5::6]


def frames_in(data: bytes) -> list[StackFrame]:
    return [
        StackFrame(function, address, kind, bool(flags & native.FRAME_GUESSED), began)
        for function, _, address, _, began, *_, flags, kind, _ in FRAME.iter_unpack(data)
    ]
