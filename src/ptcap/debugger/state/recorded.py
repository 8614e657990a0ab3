"""The values of --values, and the registers and stack slots that hold them.

They are recorded as a function starts and as it returns. From there they are followed through
plain moves, so they are still known after a prologue, until the next call.
"""

from __future__ import annotations

import os
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import iced_x86
from iced_x86 import FlowControl, Mnemonic, OpAccess, OpKind, Register, RegisterExt

from ptcap.decode.call_values import CallValues
from ptcap.decode.x86 import register_names
from ptcap.reader.session.values import CutString

if TYPE_CHECKING:
    from ptcap.debugger.motion.track import Ran, Track
    from ptcap.reader.session.values import Values, Watched

FOLLOWED = 64  # instructions

_NAMES = register_names()
_NUMBERS = {name: RegisterExt.full_register(n) for n, name in _NAMES.items()}
# The registers of which a move sets every bit, with how many it moves.
_WHOLE = {Register.EAX + n: 32 for n in range(16)} | {Register.RAX + n: 64 for n in range(16)}
_READS = (OpAccess.NONE, OpAccess.READ, OpAccess.COND_READ, OpAccess.NO_MEM_ACCESS)
_MOVES = (Mnemonic.MOV, Mnemonic.MOVSS, Mnemonic.MOVSD, Mnemonic.MOVQ, Mnemonic.MOVD)
_BRANCHES = (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH)
_HIGH_BYTES = (Register.AH, Register.BH, Register.CH, Register.DH)


class RecordedCall(NamedTuple):
    name: str
    entry: int  # the position of its first instruction
    values: Values
    watched: Watched


class Known:
    """Registers and bytes of memory, at one position."""

    def __init__(self) -> None:
        self._memory: dict[int, int] = {}
        self._words: dict[Any, int] = {}  # of a vector register, only the low one
        self._stack: dict[int, int] = {}  # registers that point into the made-up stack

    @property
    def registers(self) -> dict[str, int]:
        return {_NAMES[n]: word for n, word in self._words.items() if RegisterExt.is_gpr(n)}

    def read(self, address: int, size: int) -> bytes:
        """As much from the start as is known."""
        known = takewhile(self._memory.__contains__, range(address, address + size))
        return bytes(self._memory[at] for at in known)

    def place(self, place: str, word: int, value: object) -> None:
        """`place` is a register, or like `rsp+8`."""
        register, _, offset = place.partition("+")
        if offset.isdigit() and Register.RSP in self._stack:
            self._store(self._stack[Register.RSP] + int(offset), word.to_bytes(8, "little"))
        elif register in _NUMBERS and not offset:
            self._words[_NUMBERS[register]] = word
        if isinstance(value, str):
            self._store(word, os.fsencode(value) + b"\0" * (not isinstance(value, CutString)))

    def enter(self, base: int) -> None:
        self._stack[Register.RSP] = base - 8

    def run(self, ran: Ran) -> None:
        instruction = iced_x86.Decoder(64, ran.code).decode()
        if instruction.flow_control not in _BRANCHES:
            self._memory, self._words, self._stack = {}, {}, {}
            return
        word, pointer = self._result(instruction)
        info = iced_x86.InstructionInfoFactory().info(instruction)
        for used in info.used_memory():
            if used.access not in _READS:
                self._write(used, word)
        rsp = self._stack.get(Register.RSP)
        for written in info.used_registers():
            if written.access not in _READS:
                self._words.pop(RegisterExt.full_register(written.register), None)
                self._stack.pop(RegisterExt.full_register(written.register), None)
        target = instruction.op0_register
        if instruction.mnemonic == Mnemonic.PUSH and rsp is not None:
            self._stack[Register.RSP] = rsp + instruction.stack_pointer_increment
        elif pointer is not None:
            self._stack[target] = pointer
        elif word is not None and instruction.mnemonic == Mnemonic.MOV and target in _WHOLE:
            self._words[RegisterExt.full_register(target)] = word % (1 << _WHOLE[target])

    def _result(self, instruction: Any) -> tuple[int | None, int | None]:
        """The word that it moves, or else the place in the stack that it gives a register."""
        mnemonic, target = instruction.mnemonic, instruction.op0_register
        source = target if mnemonic == Mnemonic.PUSH else instruction.op1_register
        if mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and target in self._stack:
            if instruction.op1_kind not in (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64):
                return None, None
            step = instruction.immediate(1) * (1 if mnemonic == Mnemonic.ADD else -1)
            return None, (self._stack[target] + step) % (1 << 64)
        if mnemonic not in (*_MOVES, Mnemonic.PUSH) or source in _HIGH_BYTES:
            return None, None
        is_copy = mnemonic == Mnemonic.MOV and RegisterExt.is_gpr64(target)
        word = self._words.get(RegisterExt.full_register(source))
        if mnemonic == Mnemonic.MOV and instruction.op1_kind == OpKind.MEMORY:
            word = self._load(instruction)
        return word, self._stack.get(source) if is_copy else None

    def _load(self, instruction: Any) -> int | None:
        base, size = instruction.memory_base, iced_x86.MemorySizeExt.size(instruction.memory_size)
        if instruction.memory_index or instruction.segment_prefix or base not in self._stack:
            return None
        address = (self._stack[base] + instruction.memory_displacement) % (1 << 64)
        data = self.read(address, size)
        return int.from_bytes(data, "little") if len(data) == size else None

    def _write(self, used: Any, word: int | None) -> None:
        size = iced_x86.MemorySizeExt.size(used.memory_size)
        is_plain = not used.index and used.segment not in (Register.FS, Register.GS) and size
        if not is_plain or used.base not in self._stack:
            self._memory.clear()  # it may lie anywhere
            return
        address = (self._stack[used.base] + used.displacement) % (1 << 64)
        for at in range(address, address + size):
            self._memory.pop(at, None)
        if word is not None and size <= 8:
            self._store(address, word.to_bytes(8, "little")[:size])

    def _store(self, address: int, data: bytes) -> None:
        self._memory.update(enumerate(data, address))


class Recorded:
    def __init__(self, values: CallValues) -> None:
        self._values = values
        self.known = lru_cache(4)(self._known)

    def call(self, track: Track, position: int, depth: int) -> RecordedCall | None:
        """That of the frame at `depth`, if it was recorded."""
        frame = track.calls(position)[depth]
        function = track.context.function(frame.function)
        if not (watched := self._values.watching(function)):
            return None
        addresses = frozenset(filter(None, [track.entry_of(position, depth)]))
        ends = max(frame.began - 1, track.reach(position, False)), min(position, track.total - 1)
        # The last time that its first instruction ran may have been in a deeper call.
        for forward in (False, True):
            entry = track.search.hit(addresses, ends[not forward], ends[forward], forward)
            if entry is not None and len(track.calls(entry)) == depth + 1:
                values = self._values.at(track.tid, entry)
                return values and RecordedCall(function.name, entry, values, watched)
        return None

    def returned(self, track: Track, position: int) -> RecordedCall | None:
        """The call that has just returned, if its result was recorded."""
        calls = track.calls(position - 1)
        if len(track.calls(position)) != (called := calls.call_of(len(calls) - 1)):
            return None
        found = (self.call(track, position - 1, depth) for depth in range(called, len(calls)))
        return next((call for call in found if call and call.values.result is not None), None)

    def _known(self, track: Track, position: int, base: int) -> Known:
        """`base` is that of the innermost frame."""
        known, calls = Known(), track.calls(position)
        if not self._values.watched or not len(calls):
            return known
        start = max(position - FOLLOWED, track.reach(position, False))
        call = self.call(track, position, len(calls) - 1)
        entry = call.entry if call and call.entry >= start else None
        recent = [*track.instructions(start if entry is None else entry, position)]
        returns = [ran.position + 1 for ran in recent if ran.code in (b"\xc3", b"\xf3\xc3")]
        if returns and (call := self.returned(track, returns[-1])):
            start = returns[-1]
            if not track.calls(start).holds(len(calls) - 1, calls[len(calls) - 1].began):
                return known  # a signal has come since
            if (word := self._values.words_at(track.tid, call.entry)[-1]) is not None:
                known.place("rax", word, call.values.result)
        elif call and entry is not None:
            start = entry
            known.enter(base)
            words, places = self._values.words_at(track.tid, entry), call.watched.places or []
            for place, word, value in zip(places, words, call.values.arguments, strict=False):
                if place and word is not None:
                    known.place(place, word, value)
        else:
            return known
        for ran in recent:
            if ran.position >= start:
                known.run(ran)
        return known
