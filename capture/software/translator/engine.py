"""Gives processes their caches, and sends threads into them."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Callable
from functools import partial

from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.code.address_space import Region
from ptcap.capture.software.output.worker import Meanwhile
from ptcap.capture.software.thread import InCache, Process, Thread
from ptcap.capture.software.tracing.inject import injection
from ptcap.capture.software.tracing.seccomp import Allowance
from ptcap.capture.software.tracing.stop_queue import StopQueue
from ptcap.capture.software.tracing.syscalls import MUNMAP
from ptcap.capture.software.translator import private_unit
from ptcap.capture.software.translator._native import SLOT_CALLED, SLOT_IN_KERNEL, SLOT_R11
from ptcap.capture.software.translator.code_cache import CodeCache
from ptcap.capture.software.translator.library import Library, can_be_shared
from ptcap.capture.software.translator.recovery import take_entries
from ptcap.capture.software.translator.shared_unit import capacity
from ptcap.capture.target import ptrace

# Far below where the kernel maps things, so that the program's addresses stay as they would be,
# and there is room to grow. The sanitizers count it as the application's memory.
_HOMES = range(0x7E80_8000_0000, 0x7EA0_0000_0000, 16 << 30)

# Under a lower limit on its addresses, a process gets smaller units, in a share of that limit.
_AMPLE_ADDRESS_SPACE, _SHARE = 16 << 30, 8


class Translator:
    """Its methods raise OSError where the process cannot be given the memory."""

    def __init__(
        self,
        stops: StopQueue,
        library: Library,
        hold: Callable[[Callable[[], None], set[int]], None],
        meanwhile: Meanwhile,
        *,
        follows_forks: bool,
    ) -> None:
        """`hold` runs a function once all threads of some processes have stopped."""
        self._stops, self._library, self._hold = stops, library, hold
        self._meanwhile, self._follows_forks = meanwhile, follows_forks

    def make_room(self, thread: Thread) -> bool:
        """See to it that the thread can enter. If that took any work, it must go round again."""
        space = thread.process.space
        cache = thread.process.cache
        if cache is None or space.fresh:
            cache = cache or self._create_cache(thread, _HOMES)
            while space.fresh:  # their code is about to run, so this spares a trap
                self._bind(thread, cache, space.fresh.pop(), is_fresh=True)
        elif thread.area is None and cache.home.areas.scarce:
            with injection(thread, self._stops) as call:
                cache.home.areas.double(call)
        elif thread.area is None and cache.home.areas.has_just_become_busy():
            self._add_large_areas(thread, cache)
        elif binding := cache.binding_for(thread.regs.rip):
            if not binding.unit.full:
                return False
            cache.unbind(binding)
        elif self._bind(thread, cache, space.region(thread.regs.rip, thread.tid)):
            pass
        elif not cache.private.cramped:
            return False
        elif cache.private.shared.size >= private_unit.LARGEST_SIZE:
            self._hold(cache.clear_private_unit, set(thread.process.space.pids))
        else:
            with injection(thread, self._stops) as call:
                cache.private.grow(call)
        return True

    def enter(self, thread: Thread) -> bool:
        """Resume the thread in the cache, unless its next instruction has to be stepped."""
        cache, regs = thread.process.cache, thread.regs
        assert cache
        ip = regs.rip
        if binding := cache.binding_for(ip):
            start = binding.span.start
            offset = binding.unit.entry(ip - binding.base, binding.read, ip == cache.wanted_landing)
        else:
            start = cache.private.shared.address
            offset = cache.private.entry(ip, thread.tid, ip == cache.wanted_landing)
        if not offset or ip in thread.process.space.triggers:
            return False
        postponed = thread.signals.postponed
        if not postponed:
            thread.signals.restore_mask()
        area = thread.area = thread.area or cache.home.areas.take()
        area.prepare(gates_closed=postponed)
        if thread.process.space.hooks.entries:
            area.slots[SLOT_CALLED // 8] = read_tsc()  # no page is known to be readable any more
        inside = ptrace.Registers.from_buffer_copy(regs)
        inside.gs_base, inside.rip, thread.changed = area.address, start + offset, True
        area.slots[SLOT_R11 // 8], inside.r11 = regs.r11, -area.size
        state = InCache(ip, regs.gs_base, [])
        ptrace.set_registers(thread.tid, inside)
        ptrace.resume(thread.tid)
        thread.state, thread.changed = state, False
        return True

    def inherit(self, child: Thread, parent: Process, changes: int) -> None:
        """Give a forked child a cache like its parent's, which had so many `changes` before."""
        if parent.cache:
            cache = self._create_cache(child, range(parent.cache.home.address, 2**64, 2**64))
            cache.inherit(
                parent.cache,
                bindings=changes == parent.cache.changes and not parent.space.forks_lack_code,
            )

    def leave(self, thread: Thread) -> None:
        """The thread has no more use for its area. If it died unseen, its entries are saved."""
        if thread.area and isinstance(thread.state, InCache):
            take_entries(thread, thread.state, thread.area.entries())
            thread.state = None
        if thread.area and thread.process.cache:
            thread.process.cache.home.areas.release(thread.area)()
        thread.area = None

    def remove(self, process: Process, thread: Thread | None = None) -> None:
        """Give up the cache, which no thread is in. With a stopped `thread`, unmap it too."""
        if cache := process.cache:
            process.cache = None
            cache.close()
            self._library.pool.take_back(cache.memory)
            if thread:
                with contextlib.suppress(OSError), injection(thread, self._stops) as call:
                    for span in cache.spans:
                        call(MUNMAP, span.start, len(span))

    def _create_cache(self, thread: Thread, addresses: range) -> CodeCache:
        process = thread.process
        give, evict = self._library.pool.give, partial(_evict, process.threads)
        with injection(thread, self._stops) as call:
            for address in addresses[:-1]:
                with contextlib.suppress(FileExistsError):
                    process.cache = CodeCache(process.space, give(call, thread, address), evict)
                    return process.cache
            process.cache = CodeCache(process.space, give(call, thread, addresses[-1]), evict)
            return process.cache

    def _add_large_areas(self, thread: Thread, cache: CodeCache) -> None:
        try:
            if _address_limit(thread) >= _AMPLE_ADDRESS_SPACE:
                with injection(thread, self._stops) as call:
                    cache.home.areas.add_large(call)
        except ProcessLookupError:
            raise
        except (OSError, MemoryError):
            pass  # the small ones will do

    def _bind(
        self, thread: Thread, cache: CodeCache, region: Region | None, *, is_fresh: bool = False
    ) -> bool:
        """Have a region's code run in a shared unit, if it can be."""
        process = thread.process
        if not region or not can_be_shared(region) or region in cache.unshared:
            return False
        cache.unshared.add(region)
        if Allowance.SHARE_UNITS not in process.allowance:
            return False
        try:
            limit = _address_limit(thread)
            is_tight = limit < _AMPLE_ADDRESS_SPACE
            size = capacity(region.area.end - region.area.start, is_tight=is_tight)
            if size + sum(len(binding.span) for binding in cache.bindings) > limit // _SHARE:
                return False
            if not (is_fresh or process.space.is_pristine(region, thread.tid)):
                return False
            unit, read = self._library.unit_for(
                process.space, region, self._meanwhile, is_tight=is_tight
            )
            binding = next((binding for binding in cache.bindings if binding.unit is unit), None)
            if binding and binding.code:  # the process has mapped the same code twice
                return False
            if not binding:
                with injection(thread, self._stops) as call:
                    binding = cache.map_unit(
                        call, thread.tid, unit, read, forks=self._follows_forks
                    )
            for other in process.threads:
                other.note_birth(region.born)
            cache.bind(binding, range(region.area.start, region.area.end))
        except ProcessLookupError:
            raise
        except OSError:
            pass  # the private unit takes it
        return True


def is_gated(thread: Thread) -> bool:
    """Whether the thread is at a system call in code that decoders are known to have."""
    cache, ip = thread.process.cache, thread.regs.rip
    return bool(cache and cache.binding_for(ip)) and thread.process.space.read(ip, 2) == b"\x0f\x05"


def _address_limit(thread: Thread) -> int:
    return resource.prlimit(thread.pid, resource.RLIMIT_AS)[0] % 2**64


def _evict(threads: set[Thread]) -> None:
    """Stop the threads that may be running in a unit. Those in the kernel need not be disturbed."""
    for thread in threads:
        area = thread.area
        if area and isinstance(thread.state, InCache) and not area.slots[SLOT_IN_KERNEL // 8]:
            thread.nudge()
