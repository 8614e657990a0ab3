"""Threads: their names, their parents, and when they ran on which CPU."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class TaskEvent(NamedTuple):
    """A `fork`, an `exec`, an `exit`, or a new `name`. What preceded the recording has time 0.

    A fork with `pid == ppid` starts a thread. A thread that already ran has kind `found`.
    `mappings` counts the session's mappings that came before, which settles ties in time.
    """

    kind: str
    time: int
    pid: int
    tid: int
    ppid: int | None = None
    ptid: int | None = None
    name: str | None = None
    mappings: int = 0


class Thread(NamedTuple):
    """One thread's life. `start` and `end` are None where they lie outside the recording."""

    pid: int
    tid: int
    names: tuple[tuple[int, str], ...] = ()  # each with the time it was given
    ppid: int | None = None
    ptid: int | None = None
    start: int | None = None
    end: int | None = None

    @property
    def name(self) -> str | None:
        """The last name that it had."""
        return self.names[-1][1] if self.names else None


class ContextSwitch(NamedTuple):
    """A thread going `in` or `out` of a CPU, or being the one with which its trace `start`s.

    Only a CPU-wide recording names the other thread: the previous for `in`, the next for `out`.
    """

    time: int
    kind: str
    pid: int
    tid: int
    other_pid: int | None = None
    other_tid: int | None = None


def threads_of(events: Iterable[TaskEvent], others: Iterable[tuple[int, int]]) -> list[Thread]:
    """The threads that `events` describe, then any more among the (pid, tid) pairs in `others`."""
    threads: list[Thread] = []
    names: list[list[tuple[int, str]]] = []
    latest: dict[int, int] = {}
    for event in events:
        index = latest.get(event.tid)
        if index is None or event.kind == "fork":
            index = latest[event.tid] = len(threads)
            threads.append(Thread(event.pid, event.tid))
            names.append([])
        thread = threads[index]
        if event.kind in ("fork", "found"):
            start = event.time if event.kind == "fork" else None
            threads[index] = thread._replace(ppid=event.ppid, ptid=event.ptid, start=start)
            if event.kind == "fork" and event.ptid in latest:
                names[index] = [(event.time, name) for _, name in names[latest[event.ptid]][-1:]]
        elif event.kind == "exit":
            threads[index] = thread._replace(end=event.time)
        else:
            names[index].append((event.time, event.name or ""))
            if event.kind == "exec":  # another thread's exec takes over the id of the first
                threads[index] = thread._replace(end=None)
    threads = [t._replace(names=tuple(given)) for t, given in zip(threads, names, strict=True)]
    unnamed = {tid: pid for pid, tid in others if tid not in latest and pid > 0 and tid > 0}
    return threads + [Thread(pid, tid) for tid, pid in unnamed.items()]


def switches_in(sideband: Path) -> dict[int, list[ContextSwitch]]:
    """The switches of each CPU, in time order."""
    from ptcap.reader.perfdata.file import PerfData
    from ptcap.reader.perfdata.framing import RecordType
    from ptcap.reader.perfdata.records import ItraceStart, Switch

    by_cpu: dict[int, list[ContextSwitch]] = {}
    with PerfData(sideband) as data:
        types = RecordType.SWITCH, RecordType.SWITCH_CPU_WIDE, RecordType.ITRACE_START
        for record in data.records(*types):
            if not isinstance(record, Switch | ItraceStart):
                continue
            pid, tid, time, _, cpu = record.sample_id
            if isinstance(record, ItraceStart):
                switch = ContextSwitch(time or 0, "start", record.pid, record.tid)
            elif pid is not None and tid is not None:
                other = record.next_prev_pid, record.next_prev_tid
                switch = ContextSwitch(time or 0, "out" if record.out else "in", pid, tid, *other)
            else:
                continue
            if cpu is not None:
                by_cpu.setdefault(cpu, []).append(switch)
    for switches in by_cpu.values():
        switches.sort(key=lambda switch: switch.time)
    return by_cpu
