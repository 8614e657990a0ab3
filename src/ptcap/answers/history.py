"""The last things that each thread ran, and the call stack that it ended with."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import records, x86
from ptcap.decode.code_regions import Region
from ptcap.decode.following import SessionContext, Slice
from ptcap.decode.iterators import shape_of
from ptcap.decode.model import Function, Gap
from ptcap.decode.schedule import Progress, all_pieces, lazily, no_such_thread
from ptcap.decode.stacks.places import Frame, Place, Places
from ptcap.decode.stacks.thread_stack import ThreadStack
from ptcap.errors import UsageError
from ptcap.units import format_size

if TYPE_CHECKING:
    from ptcap.decode.pieces import Piece
    from ptcap.reader import Session

TAIL = 64 << 20
PIECE_SIZE = 64 << 10  # small, since the last ones are decoded again block by block
INSTRUCTIONS_PER_STEP = 200  # how far to look back for each taken branch


class Step(NamedTuple):
    """An instruction. `target` is where it led, if that was not the next one and is known."""

    place: Place
    text: str
    target: Place | None
    time: int | None


class ThreadHistory(NamedTuple):
    """How a thread's trace ends. `stack` starts with the innermost frame, `steps` with the oldest.

    `interrupted` is the instruction that a fault, a signal or an interrupt kept from running.
    `is_stack_whole` is false where a gap, the limit of `tail` or a late start may hide frames,
    and where one of them `is_guess`.
    """

    pid: int
    tid: int
    name: str | None
    time: int | None
    stack: list[Frame]
    is_stack_whole: bool
    steps: list[Step | Gap]
    interrupted: Step | None


class _Cut(NamedTuple):
    """The last record that counts, by its slice's number and its own."""

    slice: int
    record: int


class _Ending:
    """A thread's stack so far, and the pieces that it ran in last.

    `is_late` and `has_hole` go back to when the stack was last cleared.
    """

    def __init__(self, stack: ThreadStack, reach: int, late_runs: set[tuple[int, int]]) -> None:
        """`late_runs` has each stream and run that begins after trace that was not decoded."""
        self.stack = stack
        self.pieces: deque[tuple[Piece, int]] = deque()  # each with the instructions before it
        self.is_late = False  # the outermost frames may be missing
        self.has_hole = False  # so may some in the middle
        self._reach = reach
        self._late_runs = late_runs
        self._runs_met: set[tuple[int, int]] = set()

    def follow(self, part: Slice) -> None:
        stack = self.stack
        if not self.pieces or self.pieces[-1][0] != part.piece:
            self.pieces.append((part.piece, stack.instructions))
        if stack.begin(part):
            self.is_late = self.has_hole = False
        # Only a run's first thread is told of the gap before it, but any may have run in that gap.
        run = part.piece.stream, part.piece.run
        if run in self._late_runs and run not in self._runs_met:
            self._runs_met.add(run)
            self.is_late = True
            self.has_hole |= bool(stack.engine.frames())
        stack.follow(part)
        self.has_hole |= any(records.gaps_in(part.log))
        while len(self.pieces) > 1 and stack.instructions - self.pieces[1][1] > self._reach:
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
    opened before those are missing. `sources` looks up lines and inlined calls, which is slower.
    """
    return _histories(session, count, every_instruction, tid, tail, sources, progress, None)


def history_until(
    session: Session, tid: int, address: int, count: int, every_instruction: bool, tail: int | None
) -> ThreadHistory | None:
    """A thread as it was when it last stopped before `address` and then ran on, if it did."""
    context, ran = SessionContext(session, tail=tail), 0
    stops: list[tuple[int, _Cut]] = []
    try:
        wanted = all_pieces(session, tid=tid, size=PIECE_SIZE, tail=tail)
    except UsageError:
        return None
    for number, (part, _) in enumerate(lazily(context, native.MODE_TOTALS, wanted)):
        if part.tid == tid:
            counts = records.counts_of(part.log)
            for index in records.suspensions_at(part.log, address):
                stops = [*stops[-2:], (ran + counts[index], _Cut(number, index))]
            ran += part.instructions
    if not (cuts := [cut for before, cut in stops if before < ran]):
        return None
    return _histories(session, count, every_instruction, tid, tail, True, None, cuts[-1])[0]


def _histories(
    session: Session,
    count: int,
    every_instruction: bool,
    tid: int | None,
    tail: int | None,
    sources: bool,
    progress: Progress | None,
    cut: _Cut | None,
) -> list[ThreadHistory]:
    if tail is not None and tail < 1:
        raise UsageError(f"a tail of {tail} bytes holds nothing", remedy="give a size, like 64M")
    context, reach = SessionContext(session, tail=tail), INSTRUCTIONS_PER_STEP * count
    endings: dict[int, _Ending] = {}
    wanted = all_pieces(session, tid=tid, size=PIECE_SIZE, tail=tail)
    late_runs = {(piece.stream, piece.run) for piece in wanted if piece.gap}
    for number, (whole, _) in enumerate(lazily(context, native.MODE_TOTALS, wanted, progress)):
        if cut and number > cut.slice:
            break
        part = _start_of(whole, cut.record + 1) if cut and number == cut.slice else whole
        if tid in (None, part.tid) and (part.instructions or part.log):
            if part.tid not in endings:
                endings[part.tid] = _Ending(ThreadStack(context, part), reach, late_runs)
            endings[part.tid].follow(part)
    if tid is not None and not endings:
        if leaves_threads_out(session, tail):
            problem = f"thread {tid} is not in the last {format_size(tail or 0)} of any stream"
            raise UsageError(problem, remedy="decode more with --tail")
        raise no_such_thread(tid)

    last = {piece for ending in endings.values() for piece, _ in ending.pieces} if count else set()
    most = {t: e.stack.instructions - e.pieces[0][1] for t, e in endings.items()} if cut else {}
    logs = _last_blocks(context, [piece for piece in wanted if piece in last], reach, most)
    called = {thread.tid: thread.name for thread in session.threads}
    born = {thread.tid for thread in session.threads if thread.start and thread.ppid == thread.pid}
    histories = []
    for thread, ending in sorted(endings.items()):
        stack, engine = ending.stack, ending.stack.engine
        places = Places(context, stack.pid, engine.tsc, sources)
        steps = _steps(context, places, logs.get(thread, deque()), stack, every_instruction)
        last_steps = [step for _, step in zip(range(count), steps, strict=False)][::-1]
        frames = places.stack(stack.frames(), *stack.last_place())
        who = stack.pid, thread, called.get(thread), context.time(engine.tsc)
        saw_start = not ending.is_late and (engine.first_was_call > 0 or thread in born)
        has_bottom = saw_start or (bool(frames) and _is_entry_point(context, frames[-1].function))
        is_whole = has_bottom and not ending.has_hole and not session.config.filter
        is_whole &= not any(frame.is_guess for frame in frames)
        interrupted = _interrupted(context, places, stack)
        histories.append(ThreadHistory(*who, frames, is_whole, last_steps, interrupted))
    return histories


def leaves_threads_out(session: Session, tail: int | None) -> bool:
    """Whether a thread may have run only before the `tail` of the streams that it shared."""
    return tail is not None and any(s.cpu is not None and s.size > tail for s in session.streams)


_Log = deque[tuple[Slice, dict[int, Region]]]


def _start_of(part: Slice, length: int) -> Slice:
    """With that many records, and the instructions before the last of them."""
    ran = records.counts_of(part.log)[length - 1]
    return part._replace(log=part.log[: length * records.RECORD.size], instructions=ran)


def _last_blocks(
    context: SessionContext, pieces: list[Piece], reach: int, most: dict[int, int]
) -> dict[int, _Log]:
    """`most` has how many instructions count, for a thread that is not followed to its end."""
    logs: dict[int, _Log] = {}
    for whole, follower in lazily(context, native.MODE_BLOCKS, pieces):
        part = whole
        if (left := most.get(part.tid)) is not None:
            most[part.tid] = max(left - part.instructions, 0)
            if left < part.instructions or not left:
                size = bisect_left(records.counts_of(part.log), left) * records.RECORD.size
                part = part._replace(log=part.log[:size], instructions=left)
        if part.log or (part.is_first and part.piece.gap):
            log = logs.setdefault(part.tid, deque())
            log.append((part, follower.regions))
            while sum(kept.instructions for kept, _ in log) - log[0][0].instructions > reach:
                log.popleft()
    return logs


def _is_entry_point(context: SessionContext, function: Function) -> bool:
    """Whether a program starts in `function`, which therefore has no caller."""
    file = context.file(function.image) if function.size else None
    return bool(file and file.elf.is_program and file.address_of(function.offset) == file.elf.entry)


def _interrupted(context: SessionContext, places: Places, stack: ThreadStack) -> Step | None:
    address, has_run = stack.last_place()
    if has_run:
        return None
    time = context.time(stack.engine.tsc)
    code = context.memory.join(stack.pid, time, address).code
    text = x86.as_text(code, address, stack.engine.word_bits) if code else "(no code)"
    return Step(places.within(address, *places.locate(address)), text, None, time)


def _steps(
    context: SessionContext, places: Places, log: _Log, stack: ThreadStack, every_instruction: bool
) -> Iterator[Step | Gap]:
    """The newest first."""
    address, has_run = stack.last_place()
    following = None if has_run else (address, *places.locate(address))
    ran = stack.instructions
    for part, regions in reversed(log):
        ran -= part.instructions
        for index in reversed(range(len(part.log) // records.RECORD.size)):
            block = records.block_at(part.log, index)
            if isinstance(block, records.GapRecord):
                following = None
                yield context.gap(part, block, ran)
                continue
            region = regions[block.graph]
            shape = shape_of(region, block.offset, block.shape)
            end = block.address + shape.size
            for code in reversed(shape.codes[0 if every_instruction else -1 :]):
                address, target = end - len(code), None
                is_branch = x86.is_branch(code, shape.word_bits)
                if is_branch and following and following[0] != end:
                    target = places.within(*following)
                if every_instruction or target or (is_branch and not following):
                    place = places.within(address, region, block.offset + address - block.address)
                    text = x86.as_text(code, address, shape.word_bits)
                    yield Step(place, text, target, context.time(block.tsc))
                end = address
            following = block.address, region, block.offset
        if gap := context.opening_gap(part, ran):
            following = None
            yield gap
