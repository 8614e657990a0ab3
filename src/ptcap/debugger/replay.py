"""A program as a target: its threads' registers and memory, and what a resumed thread comes to."""

from __future__ import annotations

import signal
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.debugger import marks, notes
from ptcap.debugger.images.libraries import Libraries
from ptcap.debugger.motion.track import Track
from ptcap.debugger.motion.travel import BEGINNING, END, Stop, Travel
from ptcap.debugger.state import thread_locals
from ptcap.debugger.state.code import read_code, read_constants
from ptcap.debugger.state.crash import Death
from ptcap.debugger.state.frames import Frames
from ptcap.debugger.state.recorded import Known, Recorded
from ptcap.decode.call_values import CallValues
from ptcap.decode.memory import NEVER
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.debugger.images.folder import Folder
    from ptcap.debugger.programs import Program
    from ptcap.decode.stacks.trails import Trails


class Event(NamedTuple):
    """Its `kind` is `step`, `breakpoint`, `library`, `begin`, `end`, `signal` or `other`."""

    tid: int
    kind: str
    note: str = ""
    signal: int = 0


class Replay:
    def __init__(
        self,
        trails: Trails,
        program: Program,
        tids: list[int],
        last_tid: int,
        folder: Folder,
        pause: Callable[[], None],
    ) -> None:
        """`last_tid` is the thread in which the program ends."""
        self.context = context = trails.context
        self.program, self.tids = program, tids
        self.track = cache(lambda tid: Track(trails, program, tid, pause))
        self.travel = Travel(tids, self.track)
        is_last = program.number >= len(context.memory.process(program.pid).execs)
        crashes = [c for c in context.session.crashes if c.pid == program.pid and is_last]
        self.death = Death(context.session, crashes[0] if crashes else None)
        self.libraries = Libraries(context, program, folder)
        self.frames = Frames(self.death, self.libraries)
        self.recorded = Recorded(CallValues(context.session))
        self.destination: Stop | None = None  # of the next step
        self.finishing: tuple[int, str] | None = None  # `finish`'s breakpoint, and what it prints
        self.has_breakpoints = False  # the user has, if only pending ones
        self._last_tid = last_tid
        self._named: Stop | None = None

    def begin(self, tid: int) -> None:
        """At the end of a thread. Generated code is named as it is decoded, in any thread."""
        if self.libraries.has_generated_code:
            for other in self.tids:
                self.track(other)
        self._show_position(*self.place(tid))
        self.libraries.name_all()
        self.read(tid, marks.LINK_MAP, 1)  # makes its files, while a failure can still be told

    def place(self, tid: int) -> tuple[Track, int]:
        if tid not in self.tids or (track := self.track(tid)).is_empty:
            raise UsageError(f"thread {tid} ran nothing that was traced in this program")
        return track, self.travel.position(track)

    def describe(self, tid: int, current: int) -> str:
        """Its name, and whether it is alive at the time of the `current` thread."""
        thread = next((t for t in reversed(self.context.session.threads) if t.tid == tid), None)
        words = [thread.name] if thread and thread.name else []
        track, position = self.place(current)
        if self.track(tid).is_empty:
            words.append("not traced")
        elif thread and tid != current and (now := track.time(position)):
            words += ["not begun"] * (now < (thread.start or 0))
            words += ["ended"] * (now > (thread.end or now))
        return ", ".join(words)

    def registers(self, tid: int) -> dict[str, int]:
        if self.track(tid).is_empty:
            return {}
        track, position = self.place(tid)
        known = self.death.registers(track, position) or self._known(track, position).registers
        return {**known, "rip": track.address(position)}

    def has_memory(self, track: Track, position: int) -> bool:
        """A thread that waits is at its end long before the crash, while others still write."""
        return self.death.has_memory(track, position) and self.travel.is_at_end(self._last_tid)

    def read(self, tid: int, address: int, size: int) -> bytes:
        """As much from the start as is known."""
        libraries = self.libraries
        if (address, size) == (libraries.debug_slot, 8):
            return libraries.R_DEBUG.to_bytes(8, "little")
        for start, data in ((marks.CODE, marks.CODE_BYTES), (marks.LINK_MAP, libraries.link_map)):
            if 0 <= address - start < len(data):
                return data[address - start :][:size]
        if data := self.frames.read(address, size):
            return data
        if self.track(tid).is_empty:
            return read_constants(libraries, address, size)
        track, position = self.place(tid)
        if self.has_memory(track, position):
            data = self.death.read(address, size)
        else:
            data = self._known(track, position).read(address, size)
        data = data or read_code(libraries, track, position, address, size)
        return data or read_constants(libraries, address, size)

    def thread_locals(self, tid: int, link: int) -> int | None:
        """Where a thread has those of the library at this place in the loader's list."""
        base, library = self.registers(tid).get("fs_base"), self.libraries.linked_at(link)
        if not base or not library:
            return None
        if library == self.libraries.main:
            distance = thread_locals.of_program(library.file.elf)
        else:
            distance = thread_locals.of_library(library, self.death.read)
        return None if distance is None else base + distance

    def step(self, tid: int, forward: bool, within: range = range(0)) -> Event:
        stop = self.destination or self.travel.step(self.place(tid)[0], forward, within)
        if self._show(stop):
            return Event(tid, "library")
        if self.destination:
            self.travel.bring(END if stop.position == stop.track.last else stop.moment, None)
        self.travel.put(stop, forward)
        is_jump, self.destination = bool(self.destination), None
        return Event(tid, "step") if is_jump else self._event(stop, forward, has_crossed=True)

    def run(self, forward: bool, only: int | None) -> Event:
        travel, libraries, crash = self.travel, self.libraries, self.death.crash
        stop = travel.run(forward, only)
        if stop.kind == "end" and not only and not travel.has_goals:
            track = self.track(self._last_tid if forward else self.tids[0])
            if not track.is_empty:
                stop = Stop(track, track.last if forward else track.first, "end")
        eras = libraries.era_at(stop.track.time(stop.position)) - libraries.era
        clock = self.context.session.clock
        if self.has_breakpoints and clock and (eras > 0 if forward else eras < 0):
            # The breakpoints may lie elsewhere in the next era, so the search goes on from there.
            start = libraries.starts[libraries.era + forward]
            travel.bring((clock.to_tsc(start) - 1, NEVER), forward, only)
            libraries.enter(libraries.era + (1 if forward else -1))
            return Event(stop.track.tid, "library")
        if self._show(stop):
            if stop.kind == "breakpoint":
                travel.put_before(stop, forward)
            return Event(stop.track.tid, "library")
        was_there = travel.position(stop.track) == stop.position
        travel.bring(
            (END if forward else BEGINNING) if stop.kind == "end" else stop.moment, forward, only
        )
        travel.put(stop, forward)
        if stop.kind == "end" and forward and not was_there and self.is_at_crash(*stop[:2]):
            assert crash
            number = signal.Signals.__members__.get(crash.signal, 0)
            return Event(stop.track.tid, "signal", notes.crash(crash), number)
        return self._event(stop, forward, has_crossed=False)

    def is_at_crash(self, track: Track, position: int) -> bool:
        crash = self.death.crash
        return bool(crash and crash.tid in (None, track.tid) and position == track.total)

    def _show_position(self, track: Track, position: int) -> bool:
        """Give gdb the libraries and the names of a position. Says whether it had others."""
        time = track.time(position)
        era = self.libraries.era_at(time)
        if is_new := era != self.libraries.era:
            self.libraries.enter(era)
        return self.libraries.name(track.places(position), time) or is_new

    def _show(self, stop: Stop) -> bool:
        """Only once for each stop, so that gdb surely comes to it."""
        is_new = stop != self._named and self._show_position(stop.track, stop.position)
        self._named = stop if is_new else None
        return is_new

    def _event(self, stop: Stop, forward: bool, has_crossed: bool) -> Event:
        track, position, kind = stop
        if kind == "end":
            return Event(track.tid, "end" if forward else "begin", notes.end(track, forward))
        if kind == "gap":
            gap = track.trail.gaps[position + (forward != has_crossed)]
            return Event(track.tid, "other", notes.gap(gap, forward, has_crossed))
        if kind == "left":
            return Event(track.tid, "other", notes.left(track, position, self.recorded))
        if kind == "breakpoint" and self.finishing and self.finishing[0] == track.address(position):
            # gdb would print what it finds in the registers, and take 0 for one that is unknown.
            is_known = (
                self.finishing[1] == "word" and "rax" in self._known(track, position).registers
            )
            if not is_known:
                return Event(track.tid, "other", notes.result(track, position, self.recorded))
        return Event(track.tid, kind)

    def _known(self, track: Track, position: int) -> Known:
        calls = track.calls(position)
        base = self.frames.base(track, calls, calls.call_of(len(calls) - 1)) if len(calls) else 0
        return self.recorded.known(track, position, base)
