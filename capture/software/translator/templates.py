"""The machine code that the translator adds, and what a thread's state means at each point of it.

None of it changes the flags or uses the stack. Each template is a transaction: a thread that
stops inside one is taken back to the instruction's start, or on to its end, as its `Mark` says.
"""

from __future__ import annotations

import signal
import struct
from bisect import bisect_right
from enum import Enum, auto
from typing import NamedTuple

from ptcap.capture.software.translator import layout
from ptcap.capture.software.translator.layout import INDEX, LOG_END, SAVED, TARGET, TRAP_SAVED

u32, u64 = struct.Struct("<I").pack, struct.Struct("<Q").pack

_NUMBERS = {"rax": 0, "rcx": 1, "rdx": 2, "rbp": 5, "rsi": 6, "rdi": 7, "r10": 10, "r11": 11}

# Nobody uses this signal, and unlike the one from an int3 it resets no handler or mask.
TRAP_SIGNAL = signal.SIGSTKFLT


class At(Enum):
    """Where the program is. `ip` is the address that the translator noted for the piece."""

    START = auto()  # at `ip`
    COPY = auto()  # as far past `ip` as the thread is past the mark
    CHECK = auto()  # at `ip`, comparing the code with its copy
    STALE = auto()  # at `ip`, and the code has changed
    GATED = auto()  # at `ip`, a system call that the tracer wants to see
    BRANCHED = auto()  # at `ip`, by a path that is not logged yet
    ARRIVED = auto()  # at `ip`
    JUMPED = auto()  # at the address in rax, by a path that is not logged yet
    LANDING = auto()  # at the address in the TARGET slot
    RETURNED = auto()  # at `ip`, just out of the kernel
    WOKEN = auto()  # the same, with EINTR, although no signal has come


class Mark(NamedTuple):
    """Holds from its place in a template until the next one."""

    at: At
    saved: tuple[str, ...] = ()  # registers whose values are in their slots
    unlog: int = 0  # bytes to take back from the log


class Hole(NamedTuple):
    name: str
    size: int


class Template:
    """`code` has zeros in its holes, for the assembler to fill."""

    def __init__(self, *parts: bytes | Hole | Mark | str) -> None:
        self.code = b""
        self.offsets: dict[str, int] = {}  # of holes and labels
        self._starts: list[int] = []
        self._marks: list[Mark] = []
        for part in parts:
            if isinstance(part, Mark):
                self._starts.append(len(self.code))
                self._marks.append(part)
            elif isinstance(part, Hole):
                self.offsets[part.name] = len(self.code)
                self.code += bytes(part.size)
            elif isinstance(part, bytes):
                self.code += part
            else:
                self.offsets[part] = len(self.code)

    def for_assembler(self) -> tuple[object, ...]:
        """The fields of struct template."""
        holes = ("path", "link", "address", "negated", "jump", "cache", "origin", "second origin")
        return self.code, *(self.offsets.get(hole, 0) for hole in holes)

    def mark(self, offset: int) -> tuple[Mark, int]:
        """The mark that holds at `offset`, and how far past it that is."""
        index = bisect_right(self._starts, offset) - 1
        return self._marks[index], offset - self._starts[index]


def _move(opcode: int, register: str, slot: int) -> bytes:
    high, low = divmod(_NUMBERS[register], 8)
    return bytes([0x65, 0x48 | high << 2, opcode, low << 3 | 4, 0x25]) + u32(slot)


def _store(register: str, slot: int | None = None) -> bytes:
    """mov gs:[slot], register"""
    return _move(0x89, register, SAVED[register] if slot is None else slot)


def _load(register: str, slot: int | None = None) -> bytes:
    """mov register, gs:[slot]"""
    return _move(0x8B, register, SAVED[register] if slot is None else slot)


def _jrcxz(distance: int) -> bytes:
    return bytes([0xE3, distance])


_hex = bytes.fromhex
_SYSCALL = _hex("0f05")
_RDTSC = _hex("0f31")
_MOV_RAX, _MOV_RCX = _hex("48b8"), _hex("48b9")
_ADD_RAX_TO_RCX = _hex("488d0c01")  # lea rcx, [rcx + rax]
_SIGN_OF_RCX = _hex("480fc9 0fb6c9")  # bswap rcx; movzx ecx, cl

# A link is a jump that can be switched on and off under running threads by its opcode alone.
# Switched off, it is a `mov ecx` that falls through to a trap.
# After that comes the offset of the next link with the same target.
UNLINKED, NEXT_LINK = 0xB9, 15
_TRAP = (b"\xb9", Hole("origin", 4), b"\xe9", Hole("trap", 4))  # mov ecx, origin; jmp trap
_LINK = ("link", bytes([UNLINKED, 0, 0, 0, 0]), *_TRAP, Hole("next link", 4))


def _log(size: int, *payload: bytes) -> tuple[bytes | Hole, ...]:
    """Write an entry. Its last instruction commits it, and leaves the new index in rcx."""
    path = (_hex("65c781") + u32(LOG_END), Hole("path", 4))  # mov dword gs:[rcx + LOG_END], path
    advance = _hex("488d49") + bytes([size])  # lea rcx, [rcx + size]
    return (_load("rcx", INDEX), *path, *payload, advance, _store("rcx", INDEX))


_LOG_TIME = (
    _RDTSC,
    *_log(12, _hex("658981") + u32(LOG_END + 4), _hex("658991") + u32(LOG_END + 8)),  # eax, edx
)

# The program's own instructions, as they are.
COPY = Template(Mark(At.COPY))

# Stands before an instruction that has been rewritten, and holds for all of it.
START = Template(Mark(At.START))

# These two enclose an instruction in which a register stands in for rip.
BORROW = {
    name: Template(
        *(Mark(At.START), _store(name), Mark(At.START, (name,))),
        *(bytes([0x48, 0xB8 + _NUMBERS[name]]), Hole("address", 8)),  # mov register, rip
    )
    for name in ("rbp", "rsi", "rdi")
}
GIVE_BACK = {name: Template(Mark(At.START, (name,)), _load(name)) for name in BORROW}

# Leaves a block for a known address.
EXIT = Template(
    *(Mark(At.BRANCHED), _store("rcx"), Mark(At.BRANCHED, ("rcx",)), *_log(4)),
    *(Mark(At.ARRIVED, ("rcx",)), _jrcxz(14), _load("rcx"), *_LINK),
)

# Stands before the code that puts an indirect branch's target in rax.
FETCH = Template(Mark(At.START), _store("rax"), Mark(At.START, ("rax",)))

# Leaves a block for the address in rax, through the table.
_LANDING = Mark(At.LANDING, ("rax", "rcx"))
DISPATCH = Template(
    *(Mark(At.JUMPED, ("rax",)), _store("rcx"), Mark(At.JUMPED, ("rax", "rcx"))),
    *(_store("rax", TARGET), *_log(12, _hex("65488981") + u32(LOG_END + 4))),  # rax
    *(_LANDING, _SIGN_OF_RCX, _jrcxz(23)),
    _hex("0fb7c8"),  # movzx ecx, ax
    *(_hex("488d05"), Hole("cache", 4)),  # lea rax, [cache]
    _hex("8b8c88") + u32(layout.TABLE),  # mov ecx, [rax + 4 * rcx + TABLE]
    _hex("488d0408 ffe0"),  # lea rax, [rax + rcx]; jmp rax
    *_TRAP,
)

# Where the table leads. Landings whose addresses share their low bits form a chain.
LANDING = Template(
    *(_LANDING, _load("rcx", TARGET), _MOV_RAX, Hole("negated", 8), _ADD_RAX_TO_RCX),
    *(_jrcxz(5), b"\xe9", Hole("jump", 4), _load("rax"), _load("rcx"), *_LINK),
)
MISS = Template(_LANDING, *_TRAP)

_GATING = Mark(At.START, ("rcx", "r11"))
_TIMING = ("rcx", "r11", "rax", "rdx")
ENTER_KERNEL = Template(
    *(Mark(At.START), _store("rcx"), _store("r11"), _GATING, _load("r11", layout.GATE)),
    _hex("0fb7c8 410fb60c0b"),  # movzx ecx, ax; movzx ecx, byte [r11 + rcx]
    _hex("88cd 88d1"),  # mov ch, cl; mov cl, dl
    _hex("410fb68c0b") + u32(layout.GATE_ROWS),  # movzx ecx, byte [r11 + rcx + GATE_ROWS]
    *(_jrcxz(2), _hex("eb0a"), Mark(At.GATED, ("rcx", "r11")), *_TRAP),
    *(_GATING, _store("rax"), _store("rdx"), Mark(At.START, _TIMING), *_LOG_TIME),
    *(Mark(At.START, _TIMING, unlog=12), _load("rax"), _load("rdx")),
    *(Mark(At.START, ("rcx", "r11"), unlog=12), _SYSCALL),  # a restart may have changed rax
)
LEAVE_KERNEL = Template(
    *(Mark(At.RETURNED), _hex("488d4804"), _jrcxz(2), _hex("eb0a")),  # lea rcx, [rax + EINTR]
    *(Mark(At.WOKEN), b"\xb9", Hole("second origin", 4), b"\xe9", Hole("second trap", 4)),
    *(Mark(At.RETURNED), _store("rax"), _store("rdx"), Mark(At.RETURNED, ("rax", "rdx"))),
    *(*_LOG_TIME, Mark(At.RETURNED, ("rax", "rdx"), unlog=12), _load("rax"), _load("rdx")),
    *(_SIGN_OF_RCX, _jrcxz(15), _MOV_RCX, Hole("address", 8), *_LINK),
)

# Compares code that may have changed: CHECK, a COMPARE for each 8 bytes or fewer, and CHECKED.
_CHECKING = Mark(At.CHECK, ("rax", "rcx"))
CHECK = Template(
    *(Mark(At.CHECK), _store("rax"), _store("rcx"), _CHECKING, _hex("eb0a")),
    *(Mark(At.STALE, ("rax", "rcx")), *_TRAP, _CHECKING),
)
COMPARE = {
    size: Template(
        *(_MOV_RAX, Hole("address", 8), _hex(load), _MOV_RCX, Hole("negated", 8)),
        *(_ADD_RAX_TO_RCX, _jrcxz(5), b"\xe9", Hole("jump", 4)),
    )
    for size, load in ((1, "0fb600"), (2, "0fb700"), (4, "8b00"), (8, "488b00"))  # rax = [rax]
}
CHECKED = Template(_load("rax"), _load("rcx"))

# In the order of enum template_name.
ALL = (
    *(
        COPY,
        START,
        EXIT,
        FETCH,
        DISPATCH,
        LANDING,
        MISS,
        ENTER_KERNEL,
        LEAVE_KERNEL,
        CHECK,
        CHECKED,
    ),
    *(*BORROW.values(), *GIVE_BACK.values(), *COMPARE.values()),
)

# Stops the thread for the tracer, with every other signal held off. ecx holds the origin.
TRAP_ROUTINE = Template(
    *(_store(name, slot) for name, slot in TRAP_SAVED.items()),
    *(_store("rcx", layout.ORIGIN), "saved"),
    _hex("b80e000000 bf02000000"),  # rt_sigprocmask(SIG_SETMASK,
    _hex("488d35") + u32(17 + 23),  # the mask below,
    *(_load("rdx", layout.OLD_MASK_ADDRESS), _hex("41ba08000000"), _SYSCALL, "blocked"),
    _hex("b8ba000000") + _SYSCALL + _hex("89c7"),  # edi = gettid()
    *(b"\xbe" + u32(TRAP_SIGNAL) + _hex("b8c8000000") + _SYSCALL, "sent"),  # tkill(edi, signal)
    _hex("ebe9"),  # again, if a change of the signal's disposition has discarded it
    u64(2**64 - 1 - (1 << TRAP_SIGNAL - 1)),
)
