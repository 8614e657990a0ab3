"""The frames that gdb is given, which come from the trace's call stack and not from memory.

gdb tells frames apart by their *base*, the canonical frame address. That is the real one for a
call that is still open in the core, and otherwise made from the call's depth.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.debugger import marks
from ptcap.debugger.state.tail_calls import TailCalls
from ptcap.decode import _native as native

if TYPE_CHECKING:
    from ptcap.debugger.images.libraries import Libraries
    from ptcap.debugger.motion.track import Calls, Track
    from ptcap.debugger.state.crash import Death

_INTERRUPTING = (native.FRAME_HANDLER, native.FRAME_RESTORER)
_CONTEXT_SIZE = 0x100
# struct ucontext_t, by words.
_CONTEXT = "- - - - - r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip eflags"


class Frame(NamedTuple):
    """Without an `identity` it is left to gdb's own unwinders. `depth` is in the trace's stack."""

    registers: dict[str, int]
    identity: tuple[int, int, int] | None = None  # the base, the function, and when it was called
    depth: int | None = None
    is_guess: bool = False


class _Real(NamedTuple):
    """A frame that gdb found in the core, with when the trace's call of it began."""

    began: int
    base: int
    registers: dict[str, int]


class Frames:
    def __init__(self, death: Death, libraries: Libraries) -> None:
        self._death, self._libraries = death, libraries
        self._tail_calls = lru_cache(2)(lambda _: TailCalls(libraries.shown))  # by era
        self._real: dict[int, dict[int, _Real]] = {}  # by thread, and by the depth of the call
        self._older: dict[int, list[_Real]] = {}  # those that only the core has, innermost first
        self._contexts: list[dict[str, int]] = []
        self._context_numbers: dict[tuple[tuple[str, int], ...], int] = {}

    def learn(self, track: Track, unwound: list[dict[str, int]]) -> None:
        """Take the registers of each frame in the core, as far as the trace agrees with them."""
        calls, real = track.calls(track.total), self._real.setdefault(track.tid, {})
        bases = [registers.get("rsp", 0) for registers in unwound[1:]]
        pairs = iter(zip(unwound, bases, strict=False))
        pc, depth = track.address(track.total), len(calls) - 1
        for registers, base in pairs:
            if registers["rip"] != pc or not base:
                return
            call = calls[depth := calls.call_of(depth)]
            real[depth] = _Real(call.began, base, registers)
            pc, depth = call.return_address, depth - 1
            if call.kind == native.FRAME_HANDLER:
                next(pairs, None)  # the restorer's
            if depth < 0 or not (pc or call.kind == native.FRAME_HANDLER):
                break
        if depth < 0 and not self._is_root(track, calls):
            self._older[track.tid] = [_Real(0, base, registers) for registers, base in pairs]

    def base(self, track: Track, calls: Calls, depth: int) -> int:
        """Of the call at `depth`."""
        real = self._real.get(track.tid, {})
        outermost = next(reversed(real), depth + 1)
        if outermost > depth or not calls.holds(outermost, real[outermost].began):
            return marks.HIGH_STACK - depth * marks.FRAME_SIZE
        if depth in real and calls.holds(depth, real[depth].began):
            return real[depth].base
        lowest = min(marks.LOW_STACK, next(iter(real.values())).base)
        return lowest - depth * (marks.FRAME_SIZE if lowest == marks.LOW_STACK else 1)

    def at(self, track: Track, position: int, is_moving: bool) -> Iterator[Frame]:
        """Innermost first.

        While a command `is_moving` the thread, tail calls have no frames and a signal's handler
        counts as called. So gdb steps over both, in either direction, as it does over a call.
        """
        calls, pc = track.calls(position), track.address(position)
        real = self._real.get(track.tid, {}) if self._death.has_memory(track, position) else {}
        depth = innermost = len(calls) - 1
        known: dict[str, int] = {}
        # A return address of 0 is one that is not known, unless the fault was there.
        while depth >= 0 and (pc or depth == innermost or known):
            call = calls[called := calls.call_of(depth)]
            base = self.base(track, calls, called)
            registers = (real[called].registers if called in real else {}) | known | {"rip": pc}
            if not called and depth < innermost and not is_moving and self._is_root(track, calls):
                yield Frame({"rsp": base, "rbp": base} | registers, None, depth)
                return
            frame = calls[depth]
            yield Frame(registers, (base, frame.function, call.began), depth, frame.is_guess)
            outer = real.get(calls.call_of(called - 1)) if called else None
            kept = outer.registers if outer else {}
            if called < depth and not is_moving:
                tail_calls = self._tail_calls(self._libraries.era)
                shown = tail_calls.between(call.return_address, pc - (depth < innermost))
                for own in reversed(range(called, depth)):
                    if (after := calls[own + 1].return_address) in shown:
                        registers = kept | {"rip": after} | ({"rsp": base - 8} if kept else {})
                        yield Frame(registers, (base, calls[own].function, call.began), own)
            pc, depth, known = call.return_address, called - 1, {}
            if call.kind in _INTERRUPTING and not is_moving:
                known = self._interrupted(track, called, call.began, pc)
                if pc or known:
                    context = self._context(kept | known | {"rip": pc})
                    yield Frame({"rip": marks.SIGNAL_RETURN, "rsp": context})
        bottom = self._real.get(track.tid, {}).get(0)
        if depth < 0 and bottom and calls.holds(0, bottom.began):
            for _, base, registers in self._older.get(track.tid, []):
                pc = registers["rip"]
                yield Frame(registers if real else {"rip": pc}, (base, pc, 0))
        # gdb takes a frame at address 0 for the outermost, and says nothing.
        yield Frame({"rip": marks.UNKNOWN_CALLERS + 1, "rsp": 8, "rbp": 0})

    def read(self, address: int, size: int) -> bytes:
        """From a signal's context, where gdb looks for the registers of what was interrupted."""
        number, offset = divmod(address - marks.SIGNAL_CONTEXTS, _CONTEXT_SIZE)
        name = "".join(_CONTEXT.split()[offset // 8 :][:1])
        if not 0 <= number < len(self._contexts) or name not in self._contexts[number]:
            return b""
        return self._contexts[number][name].to_bytes(8, "little")[offset % 8 :][:size]

    def _context(self, registers: dict[str, int]) -> int:
        key = tuple(registers.items())
        if key not in self._context_numbers:
            self._context_numbers[key] = len(self._contexts)
            self._contexts.append(registers)
        return marks.SIGNAL_CONTEXTS + _CONTEXT_SIZE * self._context_numbers[key]

    def _interrupted(self, track: Track, depth: int, began: int, pc: int) -> dict[str, int]:
        """The registers at a fault, within the handler that the process then died in."""
        crash = self._death.crash
        if not crash or crash.tid != track.tid or not crash.registers:
            return {}
        is_fatal = crash.is_handled and track.calls(track.last).holds(depth, began)
        return crash.registers if is_fatal and crash.registers.get("rip") == pc else {}

    def _is_root(self, track: Track, calls: Calls) -> bool:
        """Whether the outermost frame is the one that the thread started in."""
        is_late = track.first in track.trail.gaps or track.context.session.config.filter
        return calls[0].began == track.first + 1 and not is_late
