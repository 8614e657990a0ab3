"""The tree of processes: the task events give its shape, and processes.json the rest."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from ptcap.reader.model import ProcessNote, Target
from ptcap.reader.session.tasks import TaskEvent
from ptcap.text import signal_name


@dataclass(eq=False)
class Process:
    """One process's life. What is not known is None."""

    pid: int
    ppid: int | None = None
    name: str | None = None
    """The kernel's last name for it, of at most 15 bytes."""
    commands: list[list[str] | None] = field(default_factory=list)
    """The arguments of each program that it ran, in order. There is at least one entry."""
    forked: bool = False
    """Whether it never ran an exec, so that its arguments are its parent's."""
    returncode: int | None = None
    """Its exit status, or minus the signal that killed it."""
    exited: bool = False
    """Whether it was seen to end."""
    start: int | None = None
    end: int | None = None
    tids: list[int] = field(default_factory=list)
    depth: int = 0
    parent: Process | None = field(default=None, repr=False)
    children: list[Process] = field(default_factory=list, repr=False)

    @property
    def argv(self) -> list[str] | None:
        """The arguments of the last program that it ran."""
        return self.commands[-1]

    @property
    def status(self) -> str:
        """How it ended, in words."""
        if self.returncode is None:
            return "status not known" if self.exited else "not seen to end"
        if self.returncode >= 0:
            return f"exit {self.returncode}"
        return f"killed by {signal_name(-self.returncode)}"

    def to_json(self) -> dict[str, object]:
        """Its entry in `ptcap info --json`."""
        plain = {k: v for k, v in vars(self).items() if k not in ("parent", "children")}
        return plain | {"argv": self.argv}


@dataclass
class _Life:
    process: Process
    execs: int = 0
    starts_with_exec: bool = False
    origin: tuple[_Life, int] | None = None  # its parent, and how many execs that had run by then
    living: set[int] = field(default_factory=set)
    noted: list[list[str] | None] = field(default_factory=list)
    programs: list[list[str] | None] = field(default_factory=list)  # at first, and after each exec


def processes_of(
    events: Iterable[TaskEvent],
    notes: Iterable[ProcessNote],
    target: Target | None,
    others: Iterable[tuple[int, int]],
) -> list[Process]:
    """Each before its children. `others` are (pid, tid) pairs that the events may not name."""
    lives, by_pid = _lives(events, others)
    for note in notes:
        if same_pid := by_pid.get(note.pid):
            index = bisect_right(same_pid, note.time, key=lambda life: life.process.start or 0)
            life = same_pid[max(index - 1, 0)]
            if note.kind == "exec":
                life.noted.append(note.argv)
            elif note.kind == "exit":
                life.process.returncode, life.process.exited = note.returncode, True
    for life in lives:
        is_target = target and life.process.pid == target.pid and life is by_pid[target.pid][0]
        _settle(life, target if is_target else None)
    pending = [life.process for life in reversed(lives) if not life.process.parent]
    ordered = []
    while pending:
        ordered.append(pending.pop())
        pending += reversed(ordered[-1].children)
    return ordered


def _lives(
    events: Iterable[TaskEvent], others: Iterable[tuple[int, int]]
) -> tuple[list[_Life], dict[int, list[_Life]]]:
    lives: list[_Life] = []
    by_pid: dict[int, list[_Life]] = {}

    def begin(pid: int) -> _Life:
        lives.append(_Life(Process(pid)))
        by_pid.setdefault(pid, []).append(lives[-1])
        return lives[-1]

    for event in events:
        if event.pid <= 0:
            continue
        is_birth = event.kind in ("fork", "found") and event.ppid != event.pid
        if event.pid not in by_pid or (is_birth and event.kind == "fork"):
            life = begin(event.pid)
            life.starts_with_exec = event.kind == "exec"
            if is_birth and (parents := by_pid.get(event.ppid or 0)):
                _adopt(life, parents[-1], event)
        life = by_pid[event.pid][-1]
        if is_birth and event.tid == event.pid:
            life.process.ppid = event.ppid or None
            life.process.start = event.time or None if event.kind == "fork" else None
        _follow(life, event)
    for pid, tid in others:
        if pid not in by_pid:
            begin(pid).process.tids.append(tid)
    return lives, by_pid


def _adopt(life: _Life, parent: _Life, event: TaskEvent) -> None:
    child = life.process
    child.parent, child.depth = parent.process, parent.process.depth + 1
    parent.process.children.append(child)
    if event.kind == "fork":
        life.origin, child.name = (parent, parent.execs), parent.process.name


def _follow(life: _Life, event: TaskEvent) -> None:
    process = life.process
    process.tids.append(event.tid)
    if event.kind == "exec":
        life.execs += 1
        life.living.clear()
    if event.kind == "exit":
        life.living.discard(event.tid)
    else:
        life.living.add(event.tid)
    if event.kind in ("exec", "name") and event.tid == event.pid:
        process.name = event.name
    process.exited = not life.living
    process.end = event.time or None if process.exited else None


def _settle(life: _Life, target: Target | None) -> None:
    """Give the process its arguments. Its parent has had its own."""
    process = life.process
    process.tids = list(dict.fromkeys(process.tids))
    first = life.origin[0].programs[life.origin[1]] if life.origin else None
    life.programs = [first]
    if target:
        first = target.argv if target.argv and any(target.argv) else None
        life.programs = [first] * (1 + life.starts_with_exec)
        if target.returncode is not None:
            process.returncode, process.exited = target.returncode, True
    unexplained = life.execs + 1 - len(life.programs)
    # With too few notes, there is no telling which exec each belongs to.
    later = life.noted if len(life.noted) >= unexplained else [None] * unexplained
    life.programs += later
    process.forked = bool(life.origin) and not later
    is_its_own = not later or (target and later[0] != first)
    process.commands = [first, *later] if is_its_own else [*later]
