"""Gives each process a home and a private unit: if it can, those of a process that has ended.

The process has to open them as files of ours. One that cannot, as it is another user's or has
another /proc, makes new ones itself.
"""

from __future__ import annotations

import contextlib
import mmap
import resource
from functools import partial
from typing import NamedTuple

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.tracing.seccomp import Allowance
from ptcap.capture.software.tracing.syscalls import MADVISE, MUNMAP
from ptcap.capture.software.translator import home, mapping, private_unit
from ptcap.capture.software.translator._native import HOME_DATA
from ptcap.capture.software.translator.home import Home
from ptcap.capture.software.translator.mapping import EXECUTABLE, WRITABLE
from ptcap.capture.software.translator.private_unit import PrivateUnit
from ptcap.capture.software.translator.shared_memory import Shared, our_own

_MOST_SPARE = 8
_FILES_FOR_A_SPARE = 128  # of our limit. Each takes five.


class Memory(NamedTuple):
    home: Home
    private: PrivateUnit
    is_ours: bool  # whether we have made its files

    def close(self) -> None:
        self.home.shared.close()
        self.private.shared.close()


class MemoryPool:
    def __init__(self) -> None:
        self._spare: list[Memory] = []
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(_MOST_SPARE, most_files // _FILES_FOR_A_SPARE)

    def give(self, call: Call, thread: Thread, address: int) -> Memory:
        """With its home at `address`. Raises FileExistsError if something is there."""
        if Allowance.REUSE_MEMORY in thread.process.allowance:
            try:
                return self._lend(call, thread, address)
            except (FileExistsError, ProcessLookupError):
                raise
            except OSError:
                pass
        map_new = partial(mapping.map_new, call, thread.tid, thread.process.space.find(b"\0"))
        first, second = _spans(address)
        return _memory(map_new(first, HOME_DATA), map_new(second, len(second)), is_ours=False)

    def take_back(self, memory: Memory) -> None:
        """No thread runs in it any more, but it may still be mapped."""
        spans = memory.home.shared.span, memory.private.shared.span
        memory.private.space = None
        if not memory.is_ours or spans != _spans(memory.home.address):
            memory.close()
            return
        self._spare.append(memory)
        if len(self._spare) > self._most:
            self._spare.pop(0).close()

    def _lend(self, call: Call, thread: Thread, address: int) -> Memory:
        memory = self._take_spare(address)
        if not memory:
            first, second = _spans(address)
            memory = _memory(our_own(first, HOME_DATA), our_own(second), is_ours=True)
        try:
            _map(call, thread, memory)
        except BaseException:
            self.take_back(memory)
            raise
        return memory

    def _take_spare(self, address: int) -> Memory | None:
        """Only what the kernel shows to be unmapped, and erased: no process learns of another."""
        for memory in self._spare:
            files = memory.home.shared, memory.private.shared
            is_idle = memory.home.address == address and memory.home.areas.are_all_free
            if is_idle and all(file.is_ours_alone() for file in files):
                self._spare.remove(memory)
                memory.home.erase()
                memory.private.erase()
                return memory
        return None


def _spans(address: int) -> tuple[range, range]:
    private = address - private_unit.LARGEST_SIZE
    return range(address, address + home.FIRST_SIZE), range(
        private, private + private_unit.FIRST_SIZE
    )


def _memory(first: Shared, second: Shared, *, is_ours: bool) -> Memory:
    made = Home(first, second.address)
    return Memory(made, PrivateUnit(second, made.unit_header(0)), is_ours)


def _map(call: Call, thread: Thread, memory: Memory) -> None:
    """The routines come first, in a page of the process's own, and map the rest."""
    first, second = memory.home.shared, memory.private.shared
    path, second_path = (mapping.path_for(thread.tid, file.descriptor) for file in (first, second))
    routines, data = first.span[:HOME_DATA], first.span[HOME_DATA:]
    map_path = partial(mapping.map_path, call, first.address, flags=mmap.MAP_SHARED, forks=False)
    mapping.map_at(call, routines, EXECUTABLE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 2**64 - 1)
    with contextlib.ExitStack() as undo:
        undo.callback(call, MUNMAP, routines.start, len(routines))
        call(MADVISE, routines.start, len(routines), mmap.MADV_DONTFORK)
        thread.process.space.write(routines.start, home.FIRST_PAGE + path)
        map_path(routines.start + len(home.FIRST_PAGE), data, WRITABLE, offset=HOME_DATA)
        undo.callback(call, MUNMAP, data.start, len(data))
        map_path(memory.home.scratch(second_path), second.span, EXECUTABLE)
        undo.pop_all()
