"""Keeps the last small session ready to decode, since setting up takes longer than decoding."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ptcap.decode.following import SessionContext
from ptcap.decode.pieces import Piece
from ptcap.decode.schedule import all_pieces

if TYPE_CHECKING:
    from ptcap.decode._native import Graph
    from ptcap.reader import Session
    from ptcap.reader.session.verify import Checksums

SMALL = 256 << 10  # bytes of trace


class _KeptContext(SessionContext):
    """It does not keep its session alive: a temporary one is deleted when it is dropped."""

    def __init__(self, session: Session) -> None:
        super().__init__(weakref.proxy(session))
        self._places: dict[tuple[int, int | None, int], tuple[Graph, int]] = {}
        self._inputs: dict[tuple[Piece, int], dict[str, Any]] = {}

    def locate(self, pid: int, time: int | None, address: int) -> tuple[Graph, int]:
        if not (place := self._places.get((pid, time, address))):
            place = self._places[pid, time, address] = super().locate(pid, time, address)
        return place

    def flow_inputs(self, piece: Piece, mode: int) -> dict[str, Any]:
        if not (inputs := self._inputs.get((piece, mode))):
            inputs = self._inputs[piece, mode] = super().flow_inputs(piece, mode)
        return inputs


class _Kept(NamedTuple):
    session: weakref.ref[Session]
    checksums: Checksums
    is_unchanged: Callable[[], bool]
    context: SessionContext
    pieces: list[Piece]


_last: dict[int | None, _Kept] = {}  # at most one, by the thread that was asked for


def ready(session: Session, tid: int | None) -> tuple[SessionContext, list[Piece]]:
    """A context and the pieces to decode: those that were kept, unless a file has changed."""
    kept = _last.get(tid)
    if kept and kept.checksums is session.checksums and kept.is_unchanged():
        return kept.context, kept.pieces
    _last.clear()
    is_small = sum(stream.size for stream in session.streams) <= SMALL
    return (_KeptContext if is_small else SessionContext)(session), all_pieces(session, tid=tid)


def keep(session: Session, tid: int | None, context: SessionContext, pieces: list[Piece]) -> None:
    """Call this after decoding, when the files that it needs have been checked."""
    if isinstance(context, _KeptContext) and not _last:
        reference, checksums = weakref.ref(session, lambda _: _last.clear()), session.checksums
        _last[tid] = _Kept(reference, checksums, checksums.watch(), context, pieces)
