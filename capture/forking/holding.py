"""Runs a program under ptrace as far as its fork point, and makes calls in it there."""

from __future__ import annotations

import contextlib
import os
import signal
import struct
from collections.abc import Callable, Iterator, Sequence

from ptcap.capture.target import procfs, ptrace
from ptcap.capture.target.code_places import Place
from ptcap.capture.target.libraries import Image
from ptcap.capture.target.process import Target
from ptcap.errors import RecordingError, UnavailableError, UsageError

Call = Callable[..., int]

_INT3, _SYSCALL = b"\xcc", b"\x0f\x05"
_NOT_STEPPED = (_SYSCALL, b"\xcd\x80", b"\x9c", b"\x66\x9c")  # pushf would show the trap flag
_MAPS_CODE = (9, 10)  # mmap and mprotect
_MOST_STEPS = 200_000  # a static PIE may relocate itself first


class Holder:
    """Between its methods, the program is stopped with these `regs`."""

    def __init__(self, target: Target, goal: str) -> None:
        """The target has just been launched. `goal` names the fork point, for errors."""
        if not target.seized:
            raise UnavailableError(
                "a fork server is set up with ptrace, which is not allowed here",
                remedy="see what `ptcap doctor` says of ptrace",
            )
        self.pid, self._target, self._goal = target.pid, target, goal
        options = ptrace.O_TRACESYSGOOD | ptrace.O_TRACEEXEC | ptrace.O_EXITKILL
        ptrace.set_options(self.pid, options)
        self.regs = ptrace.Registers()
        self._go_on(ptrace.run_to_syscall)
        if self.regs.cs != ptrace.CODE_SEGMENT_64:
            raise UsageError(f"{target.argv[0]} is a 32-bit program", remedy="build it for x86-64")
        self._argc, self._argv = self.word(self.regs.rsp), self.regs.rsp + 8

    def read(self, address: int, size: int) -> bytes:
        return procfs.read_memory(self.pid, address, size)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def word(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def addresses_of(self, places: Sequence[Place]) -> list[int]:
        areas = procfs.executable_areas(self.pid)
        return [span.start for place in places for span in place.spans(areas)]

    def run_to(self, places: Sequence[Place]) -> None:
        """Until one of these is reached, whenever its file comes to be mapped."""
        while not self._run_to_addresses(self.addresses_of(places)):
            pass

    def run_to_main(self, program: Image) -> None:
        """With no symbol, main is what the program hands its C library beside argc and argv.

        One that has no such library is held at its first system call.
        """
        elf = program.elf
        named = [symbol.address for symbol in elf.functions() if symbol.name == "main"]
        offset = elf.offset_of(named[0] if named else elf.entry) or 0
        start = Place(program.path, offset, 1, program.inode)
        self.run_to([start])
        areas = [area for area in procfs.executable_areas(self.pid) if start.is_in(area)]
        regs = self.regs
        for _ in range(0 if named else _MOST_STEPS):
            has_arguments = (regs.rsi & 0xFFFFFFFF, regs.rdx) == (self._argc, self._argv)
            if has_arguments and any(area.start <= regs.rdi < area.end for area in areas):
                self._run_to_addresses([regs.rdi])
                return
            if self.read(regs.rip, 2).startswith(_NOT_STEPPED):
                return
            self._go_on(ptrace.step)

    def call_with_arguments(self, function: int) -> None:
        """Call it with the addresses of argc and argv, as libFuzzer does its initialiser."""
        saved = ptrace.Registers.from_buffer_copy(self.regs)
        regs, stack = self.regs, (self.regs.rsp - 256 & -16) - 8
        self.write(stack, struct.pack("<3Q", saved.rip, self._argc, self._argv))
        regs.rip, regs.rsp, regs.rdi, regs.rsi = function, stack, stack + 8, stack + 16
        self._run_to_addresses([saved.rip])
        self.regs = saved

    @contextlib.contextmanager
    def system_calls(self) -> Iterator[Call]:
        """Gives a function that takes a call's number and arguments, and raises OSError."""
        saved = self.regs
        self.regs = regs = ptrace.Registers.from_buffer_copy(saved)

        def call(number: int, *arguments: int) -> int:
            ptrace.prepare_call(regs, saved.rip, number, arguments)
            self._go_on(ptrace.run_to_syscall)
            self._go_on(ptrace.run_to_syscall)
            return ptrace.checked(regs.rax)

        code, mask = self.read(saved.rip, len(_SYSCALL)), ptrace.get_sigmask(self.pid)
        self.write(saved.rip, _SYSCALL)
        ptrace.set_sigmask(self.pid, 2**64 - 1)
        yield call
        ptrace.set_sigmask(self.pid, mask)
        self.write(saved.rip, code)
        self.regs = saved

    def let_go(self) -> None:
        self.regs.orig_rax = ptrace.NO_SYSCALL
        ptrace.set_registers(self.pid, self.regs)
        self._target.release()

    def _run_to_addresses(self, addresses: list[int]) -> bool:
        """False if the mappings have changed first. With no addresses, that is all it waits for."""
        code = {address: self.read(address, 1) for address in addresses}
        for address in addresses:
            self.write(address, _INT3)
        deliver = 0
        while self._go_on(ptrace.resume if code else ptrace.run_to_syscall, deliver):
            if self.regs.rip - 1 in code:
                self.regs.rip -= 1
                for address, original in code.items():
                    self.write(address, original)
                return True
            deliver = signal.SIGTRAP if code else 0
            if not code and self.regs.orig_rax in _MAPS_CODE:
                break
        return False

    def _go_on(self, resume: Callable[[int, int], None], deliver: int = 0) -> bool:
        """Until a trap or a system call's stop. False after an exec."""
        if self.regs.rip:
            ptrace.set_registers(self.pid, self.regs)
        while True:
            resume(self.pid, deliver)
            status = os.waitpid(self.pid, ptrace.WALL)[1]
            if not os.WIFSTOPPED(status):
                raise self._ended(status)
            event, number = status >> 16, os.WSTOPSIG(status)
            if event == ptrace.EVENT_EXEC or (not event and number & 0x7F == signal.SIGTRAP):
                ptrace.get_registers(self.pid, self.regs)
                return not event
            deliver = 0 if event else number

    def _ended(self, status: int) -> RecordingError:
        self._target.reaped(status)
        name, code = self._target.argv[0], os.waitstatus_to_exitcode(status)
        if code == -signal.SIGTRAP:
            return threads_refused(name, self._goal)
        how = f"exited with status {code}" if code >= 0 else f"died of {signal.strsignal(-code)}"
        return RecordingError(
            f"{name} {how.lower()} before it reached {self._goal}",
            remedy="check that it runs by itself, and gets there with an empty input",
        )


def threads_refused(program: str, goal: str) -> RecordingError:
    return RecordingError(
        f"{program} has started threads before {goal}, and a fork would lack them",
        remedy="give --fork-at a function that runs before the first thread starts",
    )
