"""The last things that each thread ran, and the call stack that it ended with."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.answers.profile import ThreadTree
from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.code_regions import Region
from ptcap.decode.following import RECORD, Follower, Scene, Slice
from ptcap.decode.image_files import ImageFile, open_image
from ptcap.decode.iterators import shape_of
from ptcap.decode.model import Function, Gap, Gaps, Image
from ptcap.decode.schedule import Progress, all_pieces, eagerly, lazily, no_such_thread
from ptcap.decode.stack import HANDLER, RESTORER
from ptcap.errors import UsageError
from ptcap.units import format_size

if TYPE_CHECKING:
    from ptcap.decode.pieces import Piece
    from ptcap.elf.source_lines import SourceLine
    from ptcap.reader import Session

TAIL = 64 << 20
PIECE_SIZE = 64 << 10  # small, since the last ones are decoded again block by block
INSTRUCTIONS_PER_STEP = 200  # how far to look back for each taken branch


class Place(NamedTuple):
    """An address, which is at `offset` in the function's image."""

    address: int
    function: Function
    offset: int
    source: SourceLine | None

    def __str__(self) -> str:
        distance = self.offset - self.function.offset if self.function.size else 0
        return f"{self.function.name}{distance:+#x}" if distance else self.function.name


class Step(NamedTuple):
    """An instruction. `target` is where it led, if that was not the next one and is known."""

    place: Place
    text: str
    target: Place | None
    time: int | None


class Frame(NamedTuple):
    """A function on the stack, with the `place` that it had come to, if that is known."""

    function: Function
    place: Place | None


class ThreadHistory(NamedTuple):
    """How a thread's trace ends. `stack` starts with the innermost frame, `steps` with the oldest.

    `interrupted` is the instruction that a fault, a signal or an interrupt kept from running.
    `is_stack_whole` is false where a gap, the limit of `tail` or a late start may hide frames.
    """

    pid: int
    tid: int
    name: str | None
    time: int | None
    stack: list[Frame]
    is_stack_whole: bool
    steps: list[Step | Gap]
    interrupted: Step | None


class _Ending(ThreadTree):
    """A thread's stack so far, and the pieces that it ran in last.

    `began_with_a_call`, `is_late` and `has_hole` go back to when the stack was last cleared.
    """

    def __init__(self, reach: int, late_runs: set[tuple[int, int]]) -> None:
        """`late_runs` has each stream and run that begins after trace that was not decoded."""
        super().__init__(native.Tree())
        self.pid = 0
        self.pieces: deque[tuple[Piece, int]] = deque()  # each with the instructions before it
        self.began_with_a_call: bool | None = None
        self.is_late = False  # the outermost frames may be missing
        self.has_hole = False  # so may some in the middle
        self._reach = reach
        self._late_runs = late_runs
        self._runs_met: set[tuple[int, int]] = set()

    def entered(self, function: int, called: bool) -> None:
        super().entered(function, called)
        if self.began_with_a_call is None:
            self.began_with_a_call = called

    def clear(self) -> None:
        super().clear()
        self.began_with_a_call = None
        self.is_late = self.has_hole = False

    def follow(self, scene: Scene, part: Slice) -> None:
        if not self.pieces or self.pieces[-1][0] != part.piece:
            self.pieces.append((part.piece, self.instructions))
        self.pid = part.pid
        self.begin(part)
        # Only a run's first thread is told of the gap before it, but any may have run in that gap.
        run = part.piece.stream, part.piece.run
        if run in self._late_runs and run not in self._runs_met:
            self._runs_met.add(run)
            self.is_late = True
            self.has_hole |= bool(self.functions)
        gaps = Gaps()
        self.add(scene, part, gaps)
        self.has_hole |= any(gap.kind not in ("window", "lost") for gap in gaps)
        while len(self.pieces) > 1 and self.instructions - self.pieces[1][1] > self._reach:
            self.pieces.popleft()


def history(
    session: Session,
    *,
    count: int = 16,
    every_instruction: bool = False,
    tid: int | None = None,
    tail: int | None = TAIL,
    sources: bool = True,
    progress: Progress | None = None,
) -> list[ThreadHistory]:
    """The end of each thread, by thread id: its last `count` taken branches, or instructions.

    Only the last `tail` bytes of each stream are decoded, or all for None, so frames that were
    opened before those are missing. `sources` looks up source lines, which takes longer.
    """
    if tail is not None and tail < 1:
        raise UsageError(f"a tail of {tail} bytes holds nothing", remedy="give a size, like 64M")
    scene, reach = Scene(session), INSTRUCTIONS_PER_STEP * count
    names: dict[int, Function] = {}
    endings: dict[int, _Ending] = {}
    wanted = all_pieces(session, tid=tid, size=PIECE_SIZE, tail=tail)
    late_runs = {(piece.stream, piece.run) for piece in wanted if piece.gap}
    mode = native.MODE_PROFILE
    for part in eagerly(scene, mode, wanted, Follower.functions, names.update, None, progress):
        if tid in (None, part.tid) and (part.instructions or part.log):
            if part.tid not in endings:
                endings[part.tid] = _Ending(reach, late_runs)
            endings[part.tid].follow(scene, part)
    if tid is not None and not endings:
        if leaves_threads_out(session, tail):
            problem = f"thread {tid} is not in the last {format_size(tail or 0)} of any stream"
            raise UsageError(problem, remedy="decode more with --tail")
        raise no_such_thread(tid)

    last = {piece for ending in endings.values() for piece, _ in ending.pieces} if count else set()
    logs = _last_blocks(scene, [piece for piece in wanted if piece in last], reach)
    narrator = _Narrator(scene, sources)
    called = {thread.tid: thread.name for thread in session.threads}
    born = {thread.tid for thread in session.threads if thread.start and thread.ppid == thread.pid}
    histories = []
    for thread, ending in sorted(endings.items()):
        steps = narrator.steps(logs.get(thread, deque()), ending, every_instruction)
        last_steps = [step for _, step in zip(range(count), steps, strict=False)][::-1]
        stack = narrator.stack(ending, names)
        who = ending.pid, thread, called.get(thread), scene.time(ending.tsc)
        saw_start = not ending.is_late and (ending.began_with_a_call or thread in born)
        has_bottom = saw_start or (bool(stack) and narrator.is_entry_point(stack[-1].function))
        is_whole = has_bottom and not ending.has_hole and not session.config.filter
        interrupted = narrator.interrupted(ending)
        histories.append(ThreadHistory(*who, stack, is_whole, last_steps, interrupted))
    return histories


def leaves_threads_out(session: Session, tail: int | None) -> bool:
    """Whether a thread may have run only before the `tail` of the streams that it shared."""
    return tail is not None and any(s.cpu is not None and s.size > tail for s in session.streams)


_Log = deque[tuple[Slice, dict[int, Region]]]


def _last_blocks(scene: Scene, pieces: list[Piece], reach: int) -> dict[int, _Log]:
    logs: dict[int, _Log] = {}
    for part, follower in lazily(scene, native.MODE_BLOCKS, pieces):
        if part.log or (part.is_first and part.piece.gap):
            log = logs.setdefault(part.tid, deque())
            log.append((part, follower.regions))
            while sum(kept.instructions for kept, _ in log) - log[0][0].instructions > reach:
                log.popleft()
    return logs


class _Narrator:
    """Turns addresses into places and steps."""

    def __init__(self, scene: Scene, sources: bool) -> None:
        self._scene = scene
        self._sources = sources
        self._files: dict[Image, ImageFile | None] = {}

    def stack(self, ending: _Ending, names: dict[int, Function]) -> list[Frame]:
        frames = []
        places: dict[tuple[int, bool], Place] = {}
        address = 0 if ending.is_lost else ending.expected
        has_run = not ending.was_interrupted
        for function, return_address, kind in zip(
            *map(reversed, (ending.functions, ending.returns, ending.kinds)), strict=True
        ):
            if (address, has_run) not in places:
                places[address, has_run] = self._place_at(ending, address, has_run)
            place = places[address, has_run]
            frames.append(
                Frame(names[function], place if place.function == names[function] else None)
            )
            address, has_run = return_address, kind not in (HANDLER, RESTORER)
        return frames

    def is_entry_point(self, function: Function) -> bool:
        """Whether a program starts in `function`, which therefore has no caller."""
        file = self._file(function.image) if function.size else None
        return bool(
            file and file.elf.is_program and file.address_of(function.offset) == file.elf.entry
        )

    def interrupted(self, ending: _Ending) -> Step | None:
        if not ending.was_interrupted:
            return None
        time = self._scene.time(ending.tsc)
        code = self._scene.memory.join(ending.pid, time, ending.expected).code
        text = x86.as_text(code, ending.expected, ending.word_bits) if code else "(no code)"
        return Step(self._place_at(ending, ending.expected, False), text, None, time)

    def steps(self, log: _Log, ending: _Ending, every_instruction: bool) -> Iterator[Step | Gap]:
        """The newest first."""
        following: tuple[int, Region, int] | None = None
        if ending.was_interrupted:
            following = ending.expected, *self._locate(ending, ending.expected)
        ran = ending.instructions
        for part, regions in reversed(log):
            ran -= part.instructions
            for position in reversed(range(0, len(part.log), RECORD.size)):
                record = RECORD.unpack_from(part.log, position)
                kind, detail, start, graph, offset, _, tsc = record
                if kind == native.RECORD_GAP:
                    following = None
                    yield self._scene.gap(part, record, ran)
                    continue
                shape = shape_of(regions[graph], offset, detail)
                end = start + shape.size
                for code in reversed(shape.codes[0 if every_instruction else -1 :]):
                    address, target = end - len(code), None
                    is_branch = x86.is_branch(code, shape.word_bits)
                    if is_branch and following and following[0] != end:
                        target = self._place(*following)
                    if every_instruction or target or (is_branch and not following):
                        place = self._place(address, regions[graph], offset + address - start)
                        text = x86.as_text(code, address, shape.word_bits)
                        yield Step(place, text, target, self._scene.time(tsc))
                    end = address
                following = start, regions[graph], offset
            if gap := self._scene.opening_gap(part, ran):
                following = None
                yield gap

    def _locate(self, ending: _Ending, address: int) -> tuple[Region, int]:
        region, start = self._scene.memory.locate(ending.pid, self._scene.time(ending.tsc), address)
        return region, address - start

    def _place_at(self, ending: _Ending, address: int, has_run: bool) -> Place:
        """Where `has_run`, the place is named after the instruction that ends at `address`."""
        back = min(has_run, address)
        place = self._place(address, *self._locate(ending, address - back))
        return place._replace(offset=place.offset + back)

    def _place(self, address: int, region: Region, offset: int) -> Place:
        function, offset = region.function_at(offset), region.offset + offset
        file = self._file(function.image) if self._sources else None
        linked = file.address_of(offset) if file else None
        source = file.line_at(linked) if file and linked is not None else None
        return Place(address, function, offset, source)

    def _file(self, image: Image) -> ImageFile | None:
        if image not in self._files:
            self._files[image] = open_image(self._scene.session, image)
        return self._files[image]
