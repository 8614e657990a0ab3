"""Keeps the set of traced threads through forks, execs and exits, and reports these."""

from __future__ import annotations

import contextlib
from collections import Counter

from ptcap.capture.software.code.address_space import Space, Watchlist
from ptcap.capture.software.code.mapped_files import MappedFiles
from ptcap.capture.software.output._native import births_in
from ptcap.capture.software.output.files import Output
from ptcap.capture.software.thread import InCache, Process, Thread
from ptcap.capture.software.tracing.syscalls import CLONE_THREAD, CLONE_VM, note_descriptors
from ptcap.capture.software.translator.engine import Translator
from ptcap.capture.target import procfs

_EVERYWHERE = range(1 << 63)


class Tasks:
    def __init__(
        self,
        threads: dict[int, Thread],
        output: Output,
        files: MappedFiles,
        watch: Watchlist,
        translator: Translator,
    ) -> None:
        self._threads = threads
        self._output, self._files, self._watch, self._translator = output, files, watch, translator
        self._counts: Counter[int] = Counter()  # threads of each pid

    def is_running(self, pid: int) -> bool:
        return self._counts[pid] > 0

    def births(self) -> set[int]:
        """Those of all the generated code that can yet get into the encoder."""
        births: set[int] = set()
        for thread in self._threads.values():
            births |= births_in(thread.log.unsent)
            if isinstance(thread.state, InCache) and thread.area:
                births |= births_in(thread.area.entries())
        for process in {thread.process for thread in self._threads.values()}:
            births |= process.space.births()
            births |= process.cache.private.births() if process.cache else set()
        return births

    def adopt(self, pid: int, tids: list[int], recorded: list[int], *, exec: bool) -> None:
        """Take on a process that exists already."""
        process = self._new_process(pid, tids[0])
        for tid in tids:
            thread = self._add(pid, tid, process, recorded=tid in recorded)
            if thread.recorded or tid == pid:
                self._name(thread, exec=exec)
        process.space.discover(tids[0], fresh=_EVERYWHERE if exec else range(0))
        note_descriptors(self._threads[tids[0]])

    def cloned(self, parent: Thread, tid: int, flags: int, *, recorded: bool) -> Thread:
        pid, process = parent.pid if flags & CLONE_THREAD else tid, parent.process
        if not flags & CLONE_VM:
            process = Process(process.space.fork(pid), process)
            process.translating = parent.process.translating
        child = self._add(pid, tid, process, recorded=recorded)
        child.name = parent.name
        if recorded:
            self._output.forked(pid, tid, parent.pid, parent.tid)
        if process is not parent.process and process.space.forks_lack_code:
            process.space.forget(_EVERYWHERE.start, _EVERYWHERE.stop)
            process.space.discover(tid)
        return child

    def executed(self, old: Thread) -> Thread:
        """The thread has replaced its process, whose id it now has."""
        pid, self._output.code_replaced = old.pid, True
        self._output.executed(pid)
        self._counts[pid] += 1  # or the process would seem to exit
        if old.tid == pid:
            self._translator.leave(old)
            old.log.flush()
            self._leave(old)
        else:
            self.remove(old, exited=True)
            if leader := self._threads.get(pid):
                self.remove(leader, exited=True)
        self._counts[pid] -= 1
        old.process.space.pids.discard(pid)
        thread = self._add(
            pid, pid, self._new_process(pid, pid, old.process), recorded=old.recorded
        )
        thread.process.translating = not old.sandboxed
        self._name(thread, exec=True)
        thread.process.space.discover(pid, fresh=_EVERYWHERE)
        return thread

    def remove(self, thread: Thread, *, exited: bool) -> None:
        """End the thread's stream."""
        pid, tid = thread.pid, thread.tid
        self._translator.leave(thread)
        thread.log.interrupt()
        thread.log.flush()
        if thread.recorded:
            self._name(thread)
        self._output.ended(tid)
        self._leave(thread)
        if exited and tid != pid and thread.recorded:
            self._output.exited(pid, tid)
        if not self._counts[pid]:
            del self._counts[pid]
            thread.process.space.pids.discard(pid)
            if exited:  # only now, since perf forgets a process's mappings with its leader
                self._output.exited(pid, pid)

    def _new_process(self, pid: int, tid: int, former: Process | None = None) -> Process:
        return Process(Space(pid, tid, self._output, self._files, self._watch), former)

    def _add(self, pid: int, tid: int, process: Process, *, recorded: bool) -> Thread:
        thread = self._threads[tid] = Thread(pid, tid, process, self._output, recorded=recorded)
        process.space.pids.add(pid)
        process.threads.add(thread)
        self._counts[pid] += 1
        return thread

    def _leave(self, thread: Thread) -> None:
        del self._threads[thread.tid]
        self._counts[thread.pid] -= 1
        thread.process.threads.remove(thread)
        if not thread.process.threads:
            self._translator.remove(thread.process)
            thread.process.space.close()

    def _name(self, thread: Thread, *, exec: bool = False) -> None:
        with contextlib.suppress(OSError):
            if (name := procfs.comm(thread.tid)) != thread.name:
                thread.name = name
                self._output.named(thread.pid, thread.tid, name, exec=exec)
