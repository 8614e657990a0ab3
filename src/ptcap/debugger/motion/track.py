"""One thread within one program: where it was after each count of instructions."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.debugger.motion.search import Search
from ptcap.debugger.programs import Program
from ptcap.decode import _native as native
from ptcap.decode import records
from ptcap.decode.records import FRAME, StackFrame, frames_in
from ptcap.decode.stacks.thread_stack import ENDLESS

if TYPE_CHECKING:
    from ptcap.decode.stacks.trails import BlockRun, Trails

NEAREST_FRAMES = 256

_REMEMBERED = 8  # positions


class Ran(NamedTuple):
    """An instruction, with its thread's `count` before it."""

    position: int
    address: int
    code: bytes


class Calls:
    """A stack, outermost first. A deep one is unpacked only as far as it is looked at.

    It starts with the first `known` of `callers`, which are those that the trace later returns to.
    """

    def __init__(self, packed: bytes, callers: list[StackFrame], known: int) -> None:
        self._packed, self._callers, self._known = packed, callers, known
        self._unpacked: dict[int, StackFrame] = {}

    def __len__(self) -> int:
        return max(self._known - 1, 0) + len(self._packed) // FRAME.size

    def __getitem__(self, index: int) -> StackFrame:
        if index not in self._unpacked:
            self._unpacked[index] = self._unpack(index)
        return self._unpacked[index]

    def _unpack(self, index: int) -> StackFrame:
        if index < self._known - 1:
            return self._callers[index]
        at = (index - max(self._known - 1, 0)) * FRAME.size
        (frame,) = frames_in(self._packed[at : at + FRAME.size])
        if index == self._known - 1:
            return frame._replace(return_address=self._callers[index].return_address)
        return frame

    def call_of(self, index: int) -> int:
        """The frame that was called, and came by tail calls to this one."""
        while index and self[index].kind == native.FRAME_TAIL:
            index -= 1
        return index

    def holds(self, index: int, began: int) -> bool:
        return index < len(self) and self[index].began == began


class Track:
    """Its positions run from `first` to `last`. At each, it stands before an instruction.

    That has not run at the last position of all, where the thread was stopped.
    """

    def __init__(
        self, trails: Trails, program: Program, tid: int, pause: Callable[[], None] = lambda: None
    ) -> None:
        self.context, self.pid, self.tid = trails.context, program.pid, tid
        self._trails = trails
        self.trail = trail = trails.of(tid)
        self.search = Search(self, pause)
        self.total = trail.reach(ENDLESS)
        ends = [*(checkpoint.instructions for checkpoint in trail.checkpoints[1:]), self.total]
        own = [
            (checkpoint.instructions, end)
            for checkpoint, end in zip(trail.checkpoints, ends, strict=True)
            if checkpoint.space == program and end > checkpoint.instructions
        ]
        self.first, end = (own[0][0], own[-1][1]) if own else (0, 0)
        self.is_empty = not own
        self.last = end if end == self.total and self._ending[0] is not None else end - 1
        self.gaps = sorted(count for count in trail.gaps if self.first < count <= self.last)
        self.calls = lru_cache(_REMEMBERED)(self._calls)
        self._block = lru_cache(_REMEMBERED)(trail.block_at)

    def address(self, position: int) -> int:
        if position == self.total:
            return self._ending[0] or 0
        block = self._block(position)
        return block.address + sum(map(len, block.shape.codes[: position - block.instructions]))

    def tsc(self, position: int) -> int:
        return self._ending[1] if position == self.total else self._block(position).tsc

    def time(self, position: int) -> int | None:
        return self.context.time(self.tsc(position))

    @property
    def is_wide(self) -> bool:
        """Whether its code is 64-bit."""
        return self._block(min(self.last, self.total - 1)).shape.word_bits == 64

    def places(self, position: int) -> set[int]:
        """An address in the code of each of the innermost frames."""
        calls = self.calls(position)
        outer = (calls[depth].return_address for depth in range(len(calls))[-NEAREST_FRAMES:])
        return {self.address(position), *(address - 1 for address in outer if address)}

    def entry_of(self, position: int, depth: int) -> int | None:
        """The address at which the function of a frame starts."""
        calls = self.calls(position)
        is_innermost = depth == len(calls) - 1
        address = self.address(position) if is_innermost else calls[depth + 1].return_address - 1
        region, start = self.context.memory.locate(self.pid, self.time(position), max(address, 0))
        part = region.names.part_at(region.offset + max(address - start, 0))
        is_own = part and part.function == self.context.function(calls[depth].function)
        return start + part.entry - region.offset if part and is_own else None

    def after(self, tsc: int) -> int:
        """The first position that is later than `tsc`, or one past the last."""
        trail = self.trail
        if self.tsc(self.last) <= tsc:
            return self.last + 1
        low, high = trail.index_of(self.first), trail.index_of(self.last)
        index = bisect_right(trail.checkpoints, tsc, low + 1, high + 1, key=lambda at: at.tsc) - 1
        position = self.first
        for log in trail.logs(index, native.MODE_BLOCKS):
            times, position = records.times_of(log.part.log), log.instructions
            if (row := bisect_right(times, tsc)) < len(times):
                position += records.counts_of(log.part.log)[row]
                break
            position += log.part.instructions
        return min(max(position, self.first), self.last)

    def reach(self, position: int, forward: bool) -> int:
        """The furthest position before a gap or an end."""
        index = bisect_right(self.gaps, position)
        if forward:
            return self.gaps[index] - 1 if index < len(self.gaps) else self.last
        return self.gaps[index - 1] if index else self.first

    def blocks(self, position: int) -> Iterator[BlockRun]:
        """From the one that holds this position on."""
        trail = self.trail
        for index in range(trail.index_of(position), len(trail.checkpoints)):
            for log in trail.logs(index, native.MODE_BLOCKS):
                counts = records.counts_of(log.part.log)
                if log.instructions + log.part.instructions > position:
                    start = max(bisect_left(counts, position - log.instructions + 1) - 1, 0)
                    yield from filter(
                        None, (trail.block(log, n) for n in range(start, len(counts)))
                    )

    def instructions(self, start: int, end: int) -> Iterator[Ran]:
        for block in self.blocks(start):
            address = block.address
            for position, code in enumerate(block.shape.codes, block.instructions):
                if position >= end:
                    return
                if position >= start:
                    yield Ran(position, address, code)
                address += len(code)

    @cached_property
    def _ending(self) -> tuple[int | None, int]:
        """Where the thread was stopped, which is 0 after a jump to a null pointer, and when."""
        stack = self.trail.stack_at(self.total)
        address, has_run = stack.last_place()
        is_lost = self.total in self.trail.gaps or (has_run and not address)
        return None if is_lost else address, stack.engine.tsc

    def _calls(self, position: int) -> Calls:
        packed = self.trail.stack_at(position).engine.frames()
        bottom = frames_in(packed[: FRAME.size])
        return Calls(packed, *self._chains.get(bottom[0].began if bottom else 0, ([], 0)))

    @cached_property
    def _chains(self) -> dict[int, tuple[list[StackFrame], int]]:
        """By when an outermost frame began: frames from the outermost in, and how far it lies."""
        chains: dict[int, tuple[list[StackFrame], int]] = {}
        for began, address, function, caller_began in reversed(self.trail.callers):
            caller = StackFrame(function, 0, native.FRAME_ASSUMED, False, caller_began)
            chain, known = chains.setdefault(caller_began, ([caller], 1))
            chain[known - 1 :] = [
                caller._replace(return_address=chain[known - 1].return_address),
                caller._replace(function=0, return_address=address, began=began),
            ]
            chains[began] = chain, len(chain)
        if inherited := self._inherited():
            chain, known = chains.setdefault(self.first + 1, (inherited[-1:], 1))
            # The last of the inherited frames is the one that this thread started in.
            older = inherited[: max(len(inherited) - known, 0)]
            chain[0] = chain[0]._replace(return_address=inherited[len(older)].return_address)
            chain[:0] = older
            chains = {
                began: (own, n + len(older) * (own is chain)) for began, (own, n) in chains.items()
            }
        return chains

    def _inherited(self) -> list[StackFrame]:
        """The calls in which a forked process begins, which are its parent's."""
        session = self.context.session
        thread = next((t for t in session.threads if t[:2] == (self.pid, self.tid)), None)
        is_fork = thread and thread.ppid != self.pid and not self.first and 0 not in self.trail.gaps
        if not (thread and is_fork and thread.start and thread.ppid and session.clock):
            return []
        if thread.ptid == self.tid or thread.ptid not in self._trails.threads():
            return []
        number = bisect_right(self.context.memory.process(thread.ppid).execs, thread.start)
        parent = Track(self._trails, Program(thread.ppid, number), thread.ptid)
        position = 0 if parent.is_empty else parent.after(session.clock.to_tsc(thread.start))
        if not 0 < position <= parent.last or parent.address(position) != self.address(0):
            return []
        calls, frames = parent.calls(position), list[StackFrame]()
        for frame in map(calls.__getitem__, range(len(calls))):
            if frame.kind == native.FRAME_TAIL and frames:
                frames[-1] = frames[-1]._replace(function=frame.function)
            else:
                frames.append(frame._replace(began=0))
        return frames
