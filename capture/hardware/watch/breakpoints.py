"""--trigger, in the CPU's debug registers: the target's code stays as it is."""

from __future__ import annotations

import contextlib
import os
import signal
import struct
from collections.abc import Sequence

from ptcap.capture.hardware.plan import DEBUG_REGISTERS
from ptcap.capture.target import procfs, ptrace
from ptcap.capture.target.code_places import Place
from ptcap.elf import Elf
from ptcap.errors import FormatError

_CONTROL = 7  # DR7. Bit 2N enables register N, which by default watches for execution.
_TRAP_HWBKPT = 4
_AT_BASE, _AT_ENTRY = 7, 9


class Breakpoints:
    """Every method takes a thread that is in a ptrace stop."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places
        self._loader_hooks: dict[tuple[int, int], int | None] = {}

    def addresses(self, tid: int) -> list[int]:
        """Where the thread would reach the trigger now. None of it may be mapped yet."""
        areas = procfs.executable_areas(tid)
        return [span.start for place in self._places for span in place.spans(areas)]

    def arm(self, tid: int) -> bool:
        """Watch the trigger and return True, or else watch the loader, which may yet map it."""
        triggers = self.addresses(tid)
        addresses = triggers[:DEBUG_REGISTERS] or self._loader_hook(tid)
        self.disarm(tid)
        for number, address in enumerate(addresses):
            ptrace.set_debug_register(tid, number, address)
        ptrace.set_debug_register(tid, _CONTROL, sum(1 << 2 * n for n in range(len(addresses))))
        return bool(triggers)

    def disarm(self, tid: int) -> None:
        ptrace.set_debug_register(tid, _CONTROL, 0)

    def caused(self, tid: int, number: int) -> bool:
        """Whether the signal that is about to be delivered is ours."""
        return number == signal.SIGTRAP and ptrace.get_siginfo(tid).code == _TRAP_HWBKPT

    def reached(self, tid: int) -> bool:
        return ptrace.get_registers(tid).rip in self.addresses(tid)

    def _loader_hook(self, tid: int) -> list[int]:
        """The function that the loader calls after mapping libraries, before their code runs."""
        vector = procfs.read(tid, "auxv")
        wide = not any(vector[4:8])  # the first key is small, and no value is 0
        values = dict(struct.iter_unpack("<QQ" if wide else "<II", vector))
        if not values.get(_AT_BASE):
            return []
        for area in procfs.executable_areas(tid):
            if area.start >= values[_AT_BASE]:
                file = area.device, area.inode
                if file not in self._loader_hooks:
                    self._loader_hooks[file] = _offset_of_hook(tid, area)
                if (offset := self._loader_hooks[file]) is not None:
                    return [area.start - area.offset + offset]
                break
        return [values[_AT_ENTRY]]


def _offset_of_hook(tid: int, loader: procfs.Area) -> int | None:
    descriptor = procfs.open_area(tid, loader)
    if descriptor is None:
        return None
    with contextlib.suppress(FormatError), open(descriptor, "rb") as file:
        elf = Elf(file.read(), os.fsdecode(loader.name))
        for symbol in elf.functions():
            if symbol.name == "_dl_debug_state":
                return elf.offset_of(symbol.address)
    return None
