"""What the extension asks of the stub. Each public method is a request, in and out as JSON."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

from ptcap.debugger import notes
from ptcap.debugger.motion.travel import Stop
from ptcap.debugger.programs import choose, process_lines
from ptcap.errors import UsageError
from ptcap.text import printable

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ptcap.debugger.pipes import Json
    from ptcap.debugger.replay import Replay
    from ptcap.debugger.state.frames import Frame
    from ptcap.decode.stacks.trails import Trails


class Requests:
    def __init__(
        self, replay: Replay, trails: Trails, first_tid: int, pause: Callable[[], None]
    ) -> None:
        self._pause = pause
        self._replay, self._trails, self._first_tid = replay, trails, first_tid
        self._frames: Iterator[Frame] = iter(())

    def welcome(self) -> Json:
        replay = self._replay
        track = replay.track(self._first_tid)
        lines = notes.welcome(track, replay.death, replay.is_at_crash(track, track.last))
        in_core = [
            tid
            for tid in replay.tids
            if tid in replay.death.threads and not replay.track(tid).is_empty
            if replay.death.has_memory(*replay.place(tid))
        ]
        return {"lines": [*map(printable, lines)], "in_core": in_core}

    def unwound(self, tid: int, frames: list[dict[str, int]]) -> Json:
        """gdb's own frames of a thread in the core."""
        self._replay.frames.learn(self._replay.track(tid), frames)
        return {}

    def frames(self, tid: int, is_moving: bool, skip: int, count: int) -> Json:
        """A request that skips some goes on from the one before it."""
        if self._replay.track(tid).is_empty:
            return {"frames": []}
        if not skip:
            self._frames = self._replay.frames.at(*self._replay.place(tid), is_moving)
        return {"frames": [*islice(self._frames, count)]}

    def breakpoints(self, users: list[tuple[int, int]], has_any: bool) -> Json:
        """The address of each of the user's, with its thread or 0."""
        self._replay.travel.users, self._replay.has_breakpoints = {}, has_any
        for address, tid in users:
            self._replay.travel.users.setdefault(address, []).append(tid)
        return {}

    def command(
        self,
        tid: int,
        depth: int,
        goals: list[int],
        forward: bool,
        finish: tuple[int, str] | None,
        jump: int | None,
    ) -> Json:
        """One is about to resume the thread. With a `jump`, its step goes to that position."""
        replay, track = self._replay, self._replay.place(tid)[0]
        replay.finishing = finish
        replay.destination = None if jump is None else Stop(track, jump, "step")
        replay.travel.begin_command(track, depth, goals, forward)
        return {}

    def stopped(self, tid: int) -> Json:
        track, position = self._replay.place(tid)
        calls = track.calls(position)
        call = self._replay.recorded.call(track, position, len(calls) - 1) if len(calls) else None
        return {
            "has_memory": self._replay.has_memory(track, position),
            "doubt": notes.doubt(track, position),
            "call": printable(notes.call(call)) if call else "",
        }

    def values(self, tid: int, depth: int) -> Json:
        """The arguments of a frame's call, and then its result."""
        call = self._replay.recorded.call(*self._replay.place(tid), depth) if depth >= 0 else None
        if not call:
            raise UsageError("this frame's call was not recorded", remedy="record it with --values")
        types = [*call.watched.arguments, call.watched.result]
        return {"values": [*zip([*call.values.arguments, call.values.result], types, strict=True)]}

    def position(self, tid: int) -> Json:
        track, position = self._replay.place(tid)
        text = f"Thread {tid} is at {position}, of {track.first} to {track.last} instructions."
        return {"lines": [text]}

    def processes(self) -> Json:
        return {"lines": process_lines(self._replay.context.session, self._replay.program)}

    def find_process(self, pid: int, number: int | None) -> Json:
        return self._route(pid=pid, number=number)

    def find_position(self, tid: int, where: str) -> Json:
        crash, session = self._replay.death.crash, self._replay.context.session
        if where == "crash":
            if not (crash := crash or session.crash):
                raise UsageError("the session has no crash", remedy="go to the `end`")
            return self._route(pid=crash.pid)
        track = self._replay.place(tid)[0]
        position = {"start": track.first, "end": track.last}.get(where)
        if position is None and not where.replace(",", "").isdecimal():
            raise UsageError(f"{where!r} is no place", remedy="give start, end, crash or a count")
        return self._route(
            tid=tid, position=int(where.replace(",", "")) if position is None else position
        )

    def find_call(self, function: str, number: int, inline: bool, tid: int | None) -> Json:
        from ptcap.answers.calls.slowest import call_detail

        session = self._replay.context.session
        call = call_detail(
            session, function, number, inline=inline, tid=tid, progress=lambda *_: self._pause()
        ).call
        return self._route(tid=call.tid, position=call.start)

    def _route(self, **start: int | None) -> Json:
        """For a place in another program, gdb must connect anew."""
        program, _, track = choose(self._trails, **start)
        if (position := start.get("position")) is None:
            position = track.last
        if not track.first <= position <= track.last:
            raise UsageError(
                f"thread {track.tid} has no position {position:,}",
                remedy=f"give one from {track.first} to {track.last}",
            )
        return {"is_here": program == self._replay.program, "tid": track.tid, "position": position}
