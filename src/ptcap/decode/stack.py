"""A thread's call stack, worked out from its branches alone.

A trace has no stack pointer, so returns are matched by address. Where that fails, as after
longjmp, an exception or a gap, the stack unwinds to the nearest frame of the function reached.
native/stack.c takes the common cases of `transfer` on its own, and must agree with it.
"""

from __future__ import annotations

from ptcap.decode import _native as native
from ptcap.decode.following import Slice

# A deeper stack is dropped, and built up again. 8 MiB of stack hold half as many frames.
MAX_DEPTH = 1 << 20

# How a frame came to be.
CALLED, ASSUMED, HANDLER, RESTORER, TRAPPED = range(5)


class Stack:
    """Subclasses hear of each frame that enters and leaves."""

    def __init__(self) -> None:
        self.functions: list[int] = []
        self.returns: list[int] = []  # 0 where unknown
        self.kinds: list[int] = []
        self.expected = 0  # where the thread was when tracing last stopped
        self.is_lost = False
        self._space: tuple[int, int] | None = None
        self._runs: dict[int, int] = {}

    def entered(self, function: int, called: bool) -> None:
        """`called` is false for a function that was found running."""

    def left(self, function: int) -> None: ...

    def found_caller(self, function: int) -> None:
        """The outermost frame has returned, so `function` was below everything until now."""

    def begin(self, part: Slice) -> None:
        """Start afresh after an exec, or after a break in the stream that the thread is on."""
        piece, space = part.piece, (part.pid, part.execs)
        if self._space not in (None, space) or self._runs.get(piece.stream, piece.run) != piece.run:
            self.clear()
            self._runs.clear()
        self._space, self._runs[piece.stream] = space, piece.run

    def clear(self) -> None:
        self.pop_to(0)
        self.expected, self.is_lost = 0, True

    def push(self, function: int, return_address: int, kind: int, called: bool) -> None:
        if len(self.functions) >= MAX_DEPTH:
            self.pop_to(0)
        self.functions.append(function)
        self.returns.append(return_address)
        self.kinds.append(kind)
        self.entered(function, called)

    def pop(self) -> tuple[int, int]:
        """The return address and the kind of the frame that leaves."""
        if not self.functions:
            return 0, ASSUMED
        self.left(self.functions.pop())
        return self.returns.pop(), self.kinds.pop()

    def pop_to(self, depth: int) -> None:
        while len(self.functions) > depth:
            self.pop()

    def transfer(self, kind: int, flags: int, address: int, function: int, other: int) -> None:
        """Apply one record of the flow's log."""
        is_entry = bool(flags & native.BLOCK_ENTRY)
        if kind == native.RECORD_CALL:
            self.push(function, other, CALLED, True)
        elif kind == native.RECORD_RETURN and self.returns[-1:] == [address]:
            self.pop()
            if not self.functions:
                self._arrive(function)
            elif self.functions[-1] != function:  # the call was its function's last instruction
                self.push(function, *self.pop(), is_entry)
        elif kind == native.RECORD_SUSPEND:
            self.expected = address
        elif kind == native.RECORD_RESUME:
            self._resume(address, function, is_entry)
        elif kind == native.RECORD_EXIT:
            self.expected = self.pop()[0]
        elif kind == native.RECORD_GAP:
            self.is_lost = True
        elif flags & native.BLOCK_NOWHERE:  # a crash: keep the frame that caused it
            self.push(function, other, ASSUMED, False)
        elif kind == native.RECORD_RETURN:
            self._return_elsewhere(address, function, is_entry)
        elif kind == native.RECORD_TRAP:
            self.push(function, other, TRAPPED, is_entry)
        elif kind == native.RECORD_UNTRAP:
            self._return_from_trap(address, function, is_entry)
        elif kind == native.RECORD_UNWIND and function in self.functions:
            self._arrive(function)
        else:  # a tail call takes over its caller's frame
            self.push(function, *self.pop(), is_entry)

    def _arrive(self, function: int) -> None:
        if function in self.functions:
            while self.functions[-1] != function:
                self.pop()
            return
        if not self.functions:
            self.found_caller(function)
        self.push(function, 0, ASSUMED, False)

    def _return_elsewhere(self, address: int, function: int, is_entry: bool) -> None:
        if self.kinds[-1:] == [HANDLER]:  # into the stub that calls sigreturn
            self.push(function, self.pop()[0], RESTORER, is_entry)
        elif address in self.returns:
            while self.pop()[0] != address:
                pass
            self._arrive(function)
        else:
            is_retpoline = len(self.functions) > 1 and self.functions[-1] == self.functions[-2]
            self.pop()
            if not is_entry:
                self._arrive(function)
            elif is_retpoline:
                self.push(function, *self.pop(), True)
            else:  # a new context starts
                self.push(function, 0, CALLED, True)

    def _return_from_trap(self, address: int, function: int, is_entry: bool) -> None:
        if TRAPPED in self.kinds:
            kind = CALLED
            while kind != TRAPPED:
                self.expected, kind = self.pop()
            self._resume(address, function, is_entry)
        else:  # the trace began inside the handler
            if function not in self.functions:
                self.pop_to(0)
            self._arrive(function)

    def _resume(self, address: int, function: int, is_entry: bool) -> None:
        if self.kinds[-1:] == [RESTORER] and address != self.expected:
            self.expected = self.pop()[0]
        was_lost, self.is_lost = self.is_lost, False
        if not self.functions:
            self.push(function, 0, ASSUMED, is_entry and address != self.expected)
        elif address == self.expected and not was_lost:
            if function != self.functions[-1]:  # the code there has changed
                self.push(function, *self.pop(), False)
        elif not is_entry:
            self._arrive(function)
        elif was_lost:
            self.push(function, 0, ASSUMED, True)
        else:  # a signal handler, or a callback from code that the filter leaves out
            self.push(function, self.expected, HANDLER, True)
