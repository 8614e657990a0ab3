"""Which thread a stream was tracing at each time."""

from __future__ import annotations

from bisect import bisect_right
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ptcap.reader import Session, Stream

UNKNOWN = -1


class Turn(NamedTuple):
    """A thread has the stream from `start` until the next turn."""

    start: int
    pid: int
    tid: int


class Owners:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._turns: dict[str, list[Turn]] = {}
        self._lives: dict[int, list[Turn]] = {}
        self._exits: dict[int, list[int]] = {}
        for thread in session.threads:
            self._lives.setdefault(thread.tid, []).append(Turn(thread.start or 0, *thread[:2]))
            self._exits.setdefault(thread.tid, []).append(thread.end or 0)

    def at(self, stream: Stream, time: int | None) -> tuple[Turn, int | None]:
        """The turn at `time` and when it ends. Without a time, the stream's first."""
        if stream.file not in self._turns:
            turns = self._of_thread(stream) if stream.cpu is None else self._of_cpu(stream.cpu)
            self._turns[stream.file] = turns or [self._guess(stream)]
        turns = self._turns[stream.file]
        if time is None and stream.cpu is not None:
            # Switches that cover the whole CPU begin with threads that were never traced.
            switches = self._session.switches.get(stream.cpu, ())
            time = next((switch.time for switch in switches if switch.kind == "start"), None)
        index = max(bisect_right(turns, time or 0, key=lambda turn: turn.start), 1)
        return turns[index - 1], turns[index].start if index < len(turns) else None

    def _of_thread(self, stream: Stream) -> list[Turn]:
        """More than one where a later thread got the same id."""
        return self._lives.get(stream.tid or 0, [])

    def _of_cpu(self, cpu: int) -> list[Turn]:
        """A turn starts when the thread before leaves, and not when the new one is switched in.

        The kernel restarts the trace before it writes the record of a switch in, and times
        estimated from the trace err on the early side.
        """
        turns: list[Turn] = []
        vacant_since = None
        idle = None if self._session.config.kernel else 0  # which runs no code in user mode
        for switch in self._session.switches.get(cpu, ()):
            if switch.tid == idle:
                if switch.kind != "out" or not switch.other_pid or not switch.other_tid:
                    continue
                switch = switch._replace(kind="in", pid=switch.other_pid, tid=switch.other_tid)
            if not turns:
                turns.append(Turn(0, switch.pid, switch.tid))
            if switch.kind != "out":
                if vacant_since is not None or switch.tid != turns[-1].tid:
                    start = vacant_since or self._exit(turns[-1], switch.time)
                    turns.append(Turn(start, switch.pid, switch.tid))
                vacant_since = None
            elif switch.other_pid is not None and switch.other_tid not in (None, idle):
                turns.append(Turn(switch.time, switch.other_pid, switch.other_tid or 0))
            else:
                vacant_since = switch.time
        return turns

    def _exit(self, turn: Turn, latest: int) -> int:
        """A thread that exits is not switched out."""
        return next(
            (at for at in self._exits.get(turn.tid, ()) if turn.start < at < latest), latest
        )

    def _guess(self, stream: Stream) -> Turn:
        """No record names the thread. The session may still have only one that it can be."""
        session = self._session
        pids = {mapping.pid for mapping in session.mappings if mapping.pid > 0}
        pid = stream.pid or (session.target and session.target.pid)
        pid = pid or (pids.pop() if len(pids) == 1 else UNKNOWN)
        return Turn(0, pid, stream.tid or pid)
