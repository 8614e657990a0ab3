"""Where two runs of one build part, and whether they rejoin."""

from __future__ import annotations

import struct
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ptcap.answers._native import compare_paths
from ptcap.answers.diff.branches import Branches
from ptcap.decode import _native as native
from ptcap.decode.following import SessionContext
from ptcap.decode.image_files import image_of
from ptcap.decode.model import Function, Gaps, Image
from ptcap.decode.schedule import Progress, all_pieces, lazily
from ptcap.decode.stacks.cursor import Cursor, Position
from ptcap.decode.stacks.places import Frame, Places
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.elf.source_lines import SourceLine
    from ptcap.reader import Session

_COUNT = struct.Struct("<3Q")
_GAP = bytes(8)  # STEP_GAP, of steps.h


@dataclass(frozen=True)
class Way:
    """One run's side of a divergence: its position just after the branch, and where that led."""

    position: Position
    function: Function | None
    source: SourceLine | None
    offset: int | None = None
    """In the function's image."""


@dataclass(frozen=True)
class Divergence:
    """The last branch that both runs had in common. They parted there `count` times.

    `stack`, innermost first, and the two ways are those of the first time.
    """

    function: Function
    source: SourceLine | None
    stack: list[Frame]
    rejoins: bool
    count: int
    old: Way
    new: Way

    @property
    def offset(self) -> int | None:
        """Of the branch, in the function's image."""
        return self.stack[0].place.offset if self.stack[0].place else None


@dataclass(frozen=True)
class PathDiff:
    """`divergences` go by thread, and then in order. `count` has those beyond the limit too."""

    divergences: list[Divergence]
    count: int
    threads: tuple[int, int]
    """How many each run has. They are paired in the order in which they began."""
    gaps: tuple[Gaps, Gaps]
    """Those that were met. A thread is compared only as far as its first."""
    has_generated_code: bool
    """Such code is not compared."""
    is_same: bool | None
    """None if no difference was seen, but not all could be compared."""


def diff_paths(
    old: Session,
    new: Session,
    *,
    everything: bool = False,
    limit: int = 0,
    progress: Progress | None = None,
) -> PathDiff:
    """Follow two runs of one build side by side, and give `limit` places where they part, or all.

    Unless `everything` counts, branches in the C library and the loader do not.
    """
    if limit < 0:
        raise UsageError("the number of places to list is negative", remedy="give 0 for all")
    _check_one_build(old, new)
    branches = Branches((old, new), everything)
    runs = _Run(old, branches, progress), _Run(new, branches, None)
    divergences: list[Divergence] = []
    count, is_cut = 0, False
    for tids in zip(runs[0].threads, runs[1].threads, strict=False):
        logs = [run.logs(tid) for run, tid in zip(runs, tids, strict=True)]
        partings, words, has_gap = compare_paths(
            logs[0], logs[1], branches.number_of, branches.meeting_of
        )
        times = {(branch, rejoins): n for branch, rejoins, n in _COUNT.iter_unpack(words)}
        for branch, rejoins, old_side, new_side in partings[
            : max(limit - count, 0) if limit else None
        ]:
            ways = runs[0].way(tids[0], *old_side), runs[1].way(tids[1], *new_side)
            stack = runs[0].stack_before(ways[0].position)
            source = stack[0].place.source if stack[0].place else None
            divergences.append(
                Divergence(
                    stack[0].function, source, stack, bool(rejoins), times[branch, rejoins], *ways
                )
            )
        count, is_cut = count + len(partings), is_cut or bool(has_gap)
    threads, gaps = (len(runs[0].threads), len(runs[1].threads)), (runs[0].gaps, runs[1].gaps)
    is_whole = old.complete and new.complete and len(branches) and not (is_cut or any(gaps))
    is_same = False if count or threads[0] != threads[1] else True if is_whole else None
    return PathDiff(divergences, count, threads, gaps, branches.has_generated_code, is_same)


def _check_one_build(old: Session, new: Session) -> None:
    old_images, new_images = _images(old), _images(new)
    only_old = [image for image in old_images if image not in new_images]
    only_new = {image.name for image in new_images if image not in old_images}
    changed = [image for image in only_old if image.name in only_new or image == old_images[0]]
    if changed:
        raise UsageError(
            f"the two sessions did not run the same build of {changed[0].name}",
            remedy="paths can be compared within one build; compare two builds by cost",
        )


def _images(session: Session) -> list[Image]:
    """The program first."""
    files = (m for m in session.mappings if m.executable and m.image and m.filename.startswith("/"))
    found = {m.image: m for m in files}.values()
    return [image for image, is_elf in (image_of(session, m) for m in found) if is_elf]


class _Run:
    def __init__(self, session: Session, branches: Branches, progress: Progress | None) -> None:
        self.gaps = Gaps()
        self._context, self._branches, self._progress = SessionContext(session), branches, progress
        self._cursor: Cursor | None = None
        self.threads = self._in_order_of_birth()

    def _in_order_of_birth(self) -> list[int]:
        session = self._context.session
        tids = {stream.tid for stream in session.streams if stream.size}
        if None in tids:
            parts = lazily(self._context, native.MODE_PTWRITES, all_pieces(session))
            tids = {part.tid for part, _ in parts if part.instructions}
        forks = (event.tid for event in session.task_events if event.kind == "fork")
        births = {tid: turn for turn, tid in enumerate(forks)}
        return sorted(
            (tid for tid in tids if tid is not None), key=lambda tid: (births.get(tid, -1), tid)
        )

    def logs(self, tid: int) -> Generator[bytes, None, None]:
        context, ran = self._context, 0
        wanted = all_pieces(context.session, tid=tid)
        for part, follower in lazily(context, native.MODE_STEPS, wanted, self._progress):
            if part.tid == tid:
                self._branches.regions.update(follower.regions)
                context.add_gaps(part, ran, self.gaps)
                if context.opening_gap(part, ran):
                    yield _GAP
                yield part.bulk
                ran += part.instructions

    def way(self, tid: int, instructions: int, graph: int, offset: int) -> Way:
        if not graph:
            return Way(Position(tid, instructions), None, None)
        place = Places(self._context, 0, 0, True).within(0, self._branches.regions[graph], offset)
        return Way(Position(tid, instructions), place.function, place.source, place.offset)

    def stack_before(self, position: Position) -> list[Frame]:
        self._cursor = self._cursor or Cursor(self._context.session, tid=position.tid)
        self._cursor.seek(Position(position.tid, max(position.instructions - 1, 0)))
        return self._cursor.stack()
