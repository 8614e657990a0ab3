"""Gives processes their caches, and sends threads into them."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable

from ptcap.capture.software.output.log import Paths
from ptcap.capture.software.thread import Process, Thread
from ptcap.capture.software.tracing.inject import injection
from ptcap.capture.software.tracing.stop_queue import Events
from ptcap.capture.software.translator import layout
from ptcap.capture.software.translator.code_cache import CodeCache
from ptcap.capture.software.translator.recovery import take_entries
from ptcap.capture.software.translator.shared_memory import LogAreas, Shared
from ptcap.capture.target import ptrace

# Far below where the kernel maps things, so that the program's addresses stay as they would be,
# and there is room to grow. The sanitizers count it as the application's memory.
_CODE = range(0x7E80_0000_0000, 0x7E80_0000_0000 + (4 << 20))
_AREAS = range(0x7E81_0000_0000, 0x7E81_0000_0000 + 4 * layout.AREA_SIZE)
LARGEST_CACHE = 256 << 20


class Translator:
    """Its methods raise OSError where the process cannot be given the memory."""

    def __init__(
        self, events: Events, paths: Paths, hold: Callable[[Callable[[], None]], None]
    ) -> None:
        """`hold` runs a function once all threads have stopped."""
        self._events = events
        self._paths = paths
        self._hold = hold

    def make_room(self, thread: Thread) -> bool:
        """See to it that the thread can enter. If that took any work, it must go round again."""
        process, cache = thread.process, thread.process.cache
        if cache is None:
            memory = self._map(thread, _CODE, _AREAS, replace=False)
            process.cache = CodeCache(process.space, self._paths, *memory)
        elif cache.cramped and cache.shared.size >= LARGEST_CACHE:
            self._hold(cache.clear)
        elif cache.cramped:
            with injection(thread, self._events) as call:
                cache.grow(call)
        elif thread.area is None and cache.areas.scarce:
            with injection(thread, self._events) as call:
                cache.areas.shared.double(call)
            cache.areas.add_new()
        else:
            return False
        return True

    def enter(self, thread: Thread) -> bool:
        """Resume the thread in the cache, unless its next instruction has to be stepped."""
        cache, regs = thread.process.cache, thread.regs
        assert cache
        address = cache.entry(regs.rip, thread.tid)
        if address is None or regs.rip in thread.process.space.triggers:
            return False
        if not thread.postponed:
            thread.restore_mask()
        area = thread.area = thread.area or cache.areas.take()
        area.prepare(cache.address + (layout.CLOSED_GATE if thread.postponed else layout.OPEN_GATE))
        thread.gs_base, regs.gs_base, regs.rip = regs.gs_base, area.address, address
        ptrace.set_registers(thread.tid, regs)
        thread.in_cache, thread.changed = True, False
        ptrace.resume(thread.tid)
        return True

    def inherit(self, child: Thread, parent: Process) -> None:
        """Give a forked child a copy of its parent's cache, at the same addresses."""
        if cache := parent.cache:
            memory = self._map(child, cache.shared.span, cache.areas.shared.span, replace=True)
            child.process.cache = cache.fork(child.process.space, *memory)

    def leave(self, thread: Thread) -> None:
        """The thread has no more use for its area. If it died unseen, its entries are saved."""
        if thread.area and thread.in_cache:
            take_entries(thread, thread.area.entries())
        if thread.area and thread.process.cache:
            thread.process.cache.areas.release(thread.area)()
        thread.area, thread.in_cache = None, False

    def remove(self, process: Process, thread: Thread | None = None) -> None:
        """Give up the cache, which no thread is in. With a stopped `thread`, unmap it too."""
        if cache := process.cache:
            process.cache, process.space.on_change = None, lambda *_: None
            for shared in (cache.shared, cache.areas.shared):
                if thread:
                    with contextlib.suppress(OSError), injection(thread, self._events) as call:
                        shared.unmap(call)
                shared.close()

    def _map(
        self, thread: Thread, code: range, areas: range, *, replace: bool
    ) -> tuple[Shared, LogAreas]:
        no_name = thread.process.space.find(b"\0")
        executable, writable = mmap.PROT_READ | mmap.PROT_EXEC, mmap.PROT_READ | mmap.PROT_WRITE
        with injection(thread, self._events) as call:
            return (
                Shared(call, thread.tid, no_name, code, executable, replace=replace),
                LogAreas(Shared(call, thread.tid, no_name, areas, writable, replace=replace)),
            )
