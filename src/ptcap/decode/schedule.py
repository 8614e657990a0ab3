"""Decodes all the pieces of a session, and gives each thread's slices in the order it ran them.

Per-thread streams come one after another. Per-CPU streams are merged by time.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ptcap.decode import pieces
from ptcap.decode.following import Follower, Returns, SessionContext, Slice
from ptcap.decode.model import Gap
from ptcap.decode.pieces import Piece
from ptcap.errors import SessionError, UsageError
from ptcap.reader.session.directory import Session

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

# Called with the bytes of trace done so far, and their total.
Progress = Callable[[int, int], None]
# Runs where the piece was decoded, and gathers what the slices do not hold.
Summarize = Callable[[Follower], Any]

TASKS_PER_WORKER = 3
ASSUMED_WORKERS = 64  # where the executor does not say


class Decoded(NamedTuple):
    slices: list[Slice]
    returns: Returns
    summary: Any


def all_pieces(
    session: Session, *, tid: int | None = None, size: int | None = None, tail: int | None = None
) -> list[Piece]:
    """Those that may hold thread `tid`. Per CPU they go by time, which never falls in a stream."""
    found: list[Piece] = []
    for index, stream in enumerate(session.streams):
        if tid is not None and stream.tid not in (None, tid):
            continue
        own = pieces.cut(session, index, size or pieces.PIECE_SIZE, tail)
        if _is_per_cpu(session):
            latest = itertools.accumulate((piece.tsc for piece in own), max)
            own = [piece._replace(tsc=tsc) for piece, tsc in zip(own, latest, strict=True)]
        found += own
    return sorted(found, key=lambda piece: piece.tsc) if _is_per_cpu(session) else found


def no_such_thread(tid: int) -> UsageError:
    return UsageError(f"the trace has no thread {tid}", remedy="`ptcap report` lists the threads")


def lazily(
    context: SessionContext, mode: int, wanted: list[Piece], progress: Progress | None = None
) -> Iterator[tuple[Slice, Follower]]:
    """Slices as they are asked for, each with the follower that made it."""

    done, total = 0, sum(piece.size for piece in wanted)

    def follow(own: list[Piece]) -> Iterator[tuple[Slice, Follower]]:
        nonlocal done
        returns: tuple[int, ...] = ()
        for piece in own:
            follower = Follower(context, piece, mode, () if piece.gap else returns)
            yield from ((part, follower) for part in follower)
            returns = follower.returns().pushed
            done += piece.size
            if progress:
                progress(done, total)

    by_stream: dict[int, list[Piece]] = {}
    for piece in wanted:
        by_stream.setdefault(piece.stream, []).append(piece)
    streams = map(follow, by_stream.values())
    if _is_per_cpu(context.session):
        return heapq.merge(*streams, key=lambda pair: pair[0].tsc)
    return itertools.chain.from_iterable(streams)


def slices(
    context: SessionContext, mode: int, tid: int | None, progress: Progress | None = None
) -> Iterator[tuple[Slice, Follower, int, list[Gap]]]:
    """Each slice, with its thread's instructions before it and any gap just before it."""
    wanted = all_pieces(context.session, tid=tid)
    ran: Counter[int] = Counter()
    for part, follower in lazily(context, mode, wanted, progress):
        if tid in (None, part.tid):
            gap = context.opening_gap(part, ran[part.tid])
            yield part, follower, ran[part.tid], [gap] if gap else []
            ran[part.tid] += part.instructions
    if tid is not None and tid not in ran:
        raise no_such_thread(tid)


def eagerly(
    context: SessionContext,
    mode: int,
    wanted: list[Piece],
    summarize: Summarize,
    absorb: Callable[[Any], None],
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Iterator[Slice]:
    """Slices from whole pieces, decoded here or on `executor`. `absorb` gets each summary."""
    if not executor and not _is_per_cpu(context.session):  # so no slice has to wait for its turn
        for follower, parts in itertools.groupby(
            lazily(context, mode, wanted, progress), key=lambda pair: pair[1]
        ):
            yield from (part for part, _ in parts)
            absorb(summarize(follower))
        return
    if executor:
        results = _on_executor(executor, context, mode, wanted, summarize)
    else:
        results = (_decode(context, piece, mode, summarize) for piece in wanted)
    returns: dict[int, tuple[int, ...]] = {}
    waiting: list[tuple[int, int, Slice]] = []
    serial, is_per_cpu = itertools.count(), _is_per_cpu(context.session)
    done, total = 0, sum(piece.size for piece in wanted)
    for piece, result in zip(wanted, results, strict=True):
        before = () if piece.gap else returns.get(piece.stream, ())
        if result.returns.wanting and before:  # Intel's processors never compress across a PSB
            result, before = _decode(context, piece, mode, summarize, before), ()
        returns[piece.stream] = result.returns.after(before)
        absorb(result.summary)
        while waiting and waiting[0][0] <= piece.tsc:
            yield heapq.heappop(waiting)[2]
        for part in result.slices:
            if is_per_cpu:
                heapq.heappush(waiting, (part.tsc, next(serial), part))
            else:
                yield part
        done += piece.size
        if progress:
            progress(done, total)
    yield from (part for _, _, part in sorted(waiting))


def _is_per_cpu(session: Session) -> bool:
    return bool(session.streams) and session.streams[0].cpu is not None


def _decode(
    context: SessionContext,
    piece: Piece,
    mode: int,
    summarize: Summarize,
    returns: tuple[int, ...] = (),
) -> Decoded:
    follower = Follower(context, piece, mode, returns)
    return Decoded(list(follower), follower.returns(), summarize(follower))


def _on_executor(
    executor: Executor,
    context: SessionContext,
    mode: int,
    wanted: list[Piece],
    summarize: Summarize,
) -> Iterator[Decoded]:
    """Results in order. Only a few tasks run ahead, so that memory stays flat."""
    ahead = TASKS_PER_WORKER * getattr(executor, "_max_workers", ASSUMED_WORKERS)
    session = context.session
    source = session.path, session.checksums.fingerprint
    futures: deque[Future[list[Decoded]]] = deque()
    try:
        for batch in _batches(wanted):
            futures.append(
                executor.submit(_decode_batch, *source, context.inline, batch, mode, summarize)
            )
            if len(futures) > ahead:
                yield from futures.popleft().result()
        while futures:
            yield from futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def _batches(wanted: list[Piece]) -> Iterator[list[Piece]]:
    """Small pieces, such as those of short-lived threads, travel together."""
    batch, size = [], 0
    for piece in wanted:
        batch.append(piece)
        size += piece.size
        if size >= pieces.PIECE_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _decode_batch(
    path: Path, fingerprint: int, inline: bool, batch: list[Piece], mode: int, summarize: Summarize
) -> list[Decoded]:
    context = _context_at(path, fingerprint, inline)
    return [_decode(context, piece, mode, summarize) for piece in batch]


@lru_cache(maxsize=2)
def _context_at(path: Path, fingerprint: int, inline: bool) -> SessionContext:
    """A worker reads a session's side-band once, however many pieces it is given."""
    try:
        session = Session(path)
    except SessionError as error:
        remedy = "keep the session on storage that every worker sees at the same path"
        raise SessionError(error.problem, remedy=remedy) from None
    if session.checksums.fingerprint != fingerprint:
        raise SessionError(f"{path} was replaced while it was being decoded")
    return SessionContext(session, inline=inline)
