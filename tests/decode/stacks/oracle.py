"""The rules for one thread's stack in plain Python, applied to every transfer in turn.

It leaves out the engine's limits on parked stacks, and the survey of other threads.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import SessionContext
from ptcap.decode.records import RECORD
from ptcap.decode.schedule import slices
from ptcap.decode.stacks.thread_stack import _Host

ENTRY, STUB, SWITCHES = native.BLOCK_ENTRY, native.BLOCK_STUB, native.BLOCK_SWITCHES
LOOPS = 256


class Transfer(NamedTuple):
    kind: int
    flags: int
    address: int
    function: int
    return_address: int

    is_entry = property(lambda self: bool(self.flags & ENTRY))
    is_return = property(lambda self: self.kind == native.RECORD_RETURN)


@dataclass
class Frame:
    """`kind` is called, assumed, handler, restorer, trapped or tail."""

    function: int
    kind: str
    flags: int
    return_address: int = 0
    slot: int = 0
    landing: int = 0


def call_of(frames, at=-1):
    """The index of the call that a frame is part of."""
    at %= len(frames)
    while at and frames[at].kind == "tail":
        at -= 1
    return at


def height(pointer, frame):
    return (pointer - frame.slot + 2**31) % 2**32 - 2**31


def nearest(indexes, fits):
    return next((at for at in reversed(indexes) if fits(at)), None)


class Stack:
    """`events` has (instructions, depth, function, called) for each push, and None for a pop."""

    def __init__(self, lands_at, has_pointers):
        self.frames, self.parked, self.events = [], [], []
        self.instructions = self.expected = 0
        self.is_lost = self.is_suspended = self.has_switched = False
        self.pointer, self.untold = None, []
        self.lands_at, self.has_pointers = lands_at, has_pointers

    call = property(lambda self: self.frames[call_of(self.frames)])

    def push(self, frame, called):
        self.events.append((self.instructions, len(self.frames), frame.function, called))
        self.frames.append(frame)

    def enter(self, to, kind, called, return_address=0, slot=0):
        self.push(Frame(to.function, kind, to.flags, return_address, slot), called)

    def pop_from(self, depth):
        frame = Frame(0, "assumed", 0)
        while len(self.frames) > depth:
            frame = self.frames.pop()
            self.events.append((self.instructions, len(self.frames), frame.function, None))
        return frame

    def pop_call(self):
        return self.pop_from(call_of(self.frames) if self.frames else 0)

    def replace(self, depth, to, called):
        old = self.pop_from(depth)
        self.enter(to, old.kind, called, old.return_address, old.slot)

    def find(self, function, below=None):
        depths = range(len(self.frames) if below is None else below)
        return nearest(depths, lambda at: self.frames[at].function == function)

    def unwind_to(self, depth):
        if depth is not None:
            self.pop_from(depth + 1)
        return depth is not None

    def arrive(self, to):
        if not self.unwind_to(self.find(to.function)):
            self.enter(to, "assumed", False)

    def return_from_call(self, to):
        self.pop_call()
        if not self.frames:
            self.arrive(to)
        elif self.frames[-1].function != to.function:
            self.replace(len(self.frames) - 1, to, to.is_entry)

    def switch(self, frames):
        self.parked += [list(self.frames)] if self.frames else []
        self.pop_from(0)
        self.has_switched = True
        for frame in frames:
            self.push(frame, False)

    def take_up(self, index, depth):
        self.switch(self.parked.pop(index)[: depth + 1])
        return True

    def start_stack(self, to, slot=0):
        self.switch([])
        self.enter(to, "assumed", to.is_entry, slot=slot)

    def jump(self, to):
        frames, top = self.frames, self.frames[-1]
        is_stub, inherited = top.flags & STUB, STUB if top.flags & native.BLOCK_BINDER else 0
        is_outermost = not call_of(frames) and self.call.kind == "assumed" and not self.has_switched
        if is_outermost and to.kind == native.RECORD_INDIRECT_JUMP and not is_stub:
            return self.replace(0, to, to.is_entry)
        if is_stub and top.kind != "tail":
            return self.replace(
                len(frames) - 1, to._replace(flags=to.flags | inherited), to.is_entry
            )
        site = self.pop_from(len(frames) - 1).return_address if is_stub else to.return_address
        chain = range(call_of(frames), len(frames))
        met = nearest(chain, lambda at: frames[at].function == to.function)
        if met is not None and to.is_entry:
            return self.replace(met, to._replace(flags=to.flags | LOOPS), True)
        if met is not None:
            return self.unwind_to(met)
        if frames[-1].kind == "tail" and (
            frames[-2].flags & LOOPS or not frames[-1].flags & ENTRY or len(chain) > 16
        ):
            self.pop_from(len(frames) - 1)
        return self.enter(to._replace(flags=to.flags | inherited), "tail", to.is_entry, site)

    def follow_retpoline(self, to):
        frames, call = self.frames, self.call
        depth = call_of(frames)
        is_thunk = call.kind == "called" and not call.flags & ENTRY and to.is_entry
        if not (is_thunk and depth and frames[depth - 1].function == call.function):
            return False
        self.pop_call()
        frames[-1].flags |= STUB
        self.jump(to)
        return True

    def resume(self, to):
        was_lost, self.is_lost, self.is_suspended = self.is_lost, False, False
        if self.frames and self.call.kind == "restorer" and to.address != self.expected:
            self.expected = self.pop_call().return_address
        if not self.frames:
            self.enter(to, "assumed", to.is_entry and to.address != self.expected)
        elif to.address == self.expected and not was_lost:
            if to.function != self.frames[-1].function:
                self.replace(len(self.frames) - 1, to, False)
        elif not to.is_entry:
            self.arrive(to)
        elif was_lost:
            self.enter(to, "assumed", True)
        else:
            self.enter(to, "handler", True, self.expected)

    def return_from_trap(self, to):
        trap = nearest(range(len(self.frames)), lambda at: self.frames[at].kind == "trapped")
        if trap is not None:
            self.expected = self.pop_from(trap).return_address
            return self.resume(to)
        if self.find(to.function) is None:
            self.pop_from(0)
        return self.arrive(to)

    def branch(self, to):
        if not self.frames:
            is_nowhere = to.flags & native.BLOCK_NOWHERE
            return self.enter(to, "assumed", to.is_entry, to.return_address if is_nowhere else 0)
        call, has_pointer = self.call, self.pointer is not None
        goes_back = to.is_return and call.return_address == to.address
        is_plain = to.flags & (ENTRY | native.BLOCK_VAGUE) and not self.frames[-1].flags & SWITCHES
        if goes_back and not (has_pointer and call.kind == "called"):
            self.return_from_call(to)
        elif to.flags & native.BLOCK_NOWHERE:
            self.enter(to, "assumed", False, to.return_address)
        elif to.is_return and call.kind == "handler":
            self.replace(call_of(self.frames), to, to.is_entry)
            self.frames[-1].kind = "restorer"
        elif has_pointer:
            self.by_pointer(to, self.pointer)
        elif to.kind == native.RECORD_JUMP or (is_plain and not to.is_return):
            self.jump(to)
        else:
            (self.return_by_site if to.is_return else self.jump_by_site)(to)
        return None

    def apply(self, to):
        if to.kind == native.RECORD_POINTER:
            self.pointer, self.untold = to.flags, [f for f in self.frames if f.kind == "called"]
            return
        if to.kind == native.RECORD_SLOT:
            if self.untold and self.untold[-1].return_address % 2**31 == to.return_address:
                self.untold.pop().slot = to.flags
            else:
                self.untold = []
            return
        if to.kind == native.RECORD_CALL:
            if to.flags & native.BLOCK_SAVES and self.frames:
                self.frames[-1].landing = to.return_address
            self.enter(to, "called", True, to.return_address)
        elif to.kind == native.RECORD_TRAP:
            self.enter(to, "trapped", to.is_entry, to.return_address)
        elif to.kind == native.RECORD_UNTRAP:
            self.return_from_trap(to)
        elif to.kind == native.RECORD_RESUME:
            self.resume(to)
        elif to.kind == native.RECORD_SUSPEND:
            self.expected, self.is_lost, self.is_suspended = to.address, False, True
        elif to.kind == native.RECORD_EXIT:
            self.expected = self.pop_call().return_address
        elif to.kind == native.RECORD_GAP:
            self.expected = self.expected if self.is_suspended else 0
            self.is_lost, self.is_suspended = True, False
        else:
            self.branch(to)
        self.pointer = None

    # Without the stack pointer.

    @staticmethod
    def site(frames, to, most):
        """The frame that waits for a return or a longjmp to the address."""
        for at in reversed(range(len(frames))[-most:]):
            is_call = at and frames[at].kind == "called" and frames[at].return_address == to.address
            if frames[at].landing == to.address or is_call:
                at -= frames[at].landing != to.address
                return at if frames[at].function == to.function else None
        return None

    def by_site(self, to):
        for in_top_call in (True, False):
            for index, frames in enumerate(self.parked):
                most = len(frames) - call_of(frames) if in_top_call else 32
                if (depth := self.site(frames, to, most)) is not None:
                    return self.take_up(index, depth)
            if in_top_call and self.unwind_to(self.site(self.frames, to, len(self.frames))):
                return True
        return False

    def by_function(self, to):
        frames = self.frames
        own = [at for at, frame in enumerate(frames) if frame.function == to.function]

        def lands(at):
            is_call = at + 1 < len(frames) and frames[at + 1].kind != "tail"
            return is_call and self.lands_at(frames[at + 1].return_address, to.address)

        chosen = nearest(own, lands) if len(own) > 1 else None
        return self.unwind_to(self.find(to.function) if chosen is None else chosen)

    def return_by_site(self, to):
        if self.follow_retpoline(to) or self.by_site(to):
            return
        if self.call.kind == "called" and (to.is_entry or self.has_switched):
            self.start_stack(to)
            return
        self.pop_call()
        if not self.by_function(to):
            self.arrive(to)

    def jump_by_site(self, to):
        switches, own = self.frames[-1].flags & SWITCHES, self.find(to.function)
        if to.is_entry or (self.has_pointers and not switches):
            (self.start_stack if switches else self.jump)(to)
        elif self.call.kind == "called" and self.call.return_address == to.address:
            self.return_from_call(to)
        elif self.by_site(to):
            return
        elif own is not None and own >= call_of(self.frames):
            self.jump(to)
        elif not self.by_function(to):
            (self.start_stack if switches else self.jump)(to)

    # With it, for stacks that stay where they are.

    @staticmethod
    def caller(frames, to, pointer, is_exact):
        def fits(at):
            call = frames[at + 1]
            is_site = call.return_address == to.address or not is_exact
            return frames[at].function == to.function and height(pointer, call) == 8 and is_site

        return nearest(range(len(frames) - 1), fits)

    def by_pointer(self, to, pointer):
        frames, call = self.frames, self.call
        is_same = to.function == frames[-1].function
        if is_same and not to.is_return and call.slot and height(pointer, call) <= 0:
            return None
        for is_exact in (True, False):
            if (depth := self.caller(frames, to, pointer, is_exact)) is not None:
                return self.unwind_to(depth)
            for index in reversed(range(len(self.parked))):
                if (depth := self.caller(self.parked[index], to, pointer, is_exact)) is not None:
                    return self.take_up(index, depth)
        above = height(pointer, call) if call.slot else 0
        if not (frames[-1].flags & SWITCHES and call.slot and above != 8):
            if to.is_return and above == 8 and self.follow_retpoline(to):
                return None
            if call.return_address == to.address and 0 <= above <= 256:
                return self.return_from_call(to)
            if to.is_return and call.kind != "called" and 0 <= above <= 256:
                self.pop_call()
                return self.arrive(to)
            if is_same and not to.is_return and above <= 0:
                return None
            reach = range(-2048, 2049) if to.is_entry and not to.is_return else range(-256, 1)
            if not is_same and call.slot and above in reach:
                return self.jump(to)
        if to.is_entry:
            is_new = call.slot or frames[-1].flags & SWITCHES or to.is_return
            return self.start_stack(to, pointer) if is_new else self.jump(to)

        def holds(at):
            own = frames[call_of(frames, at)]
            return frames[at].function == to.function and height(pointer, own) <= 0

        return self.unwind_to(nearest(range(len(frames)), holds)) or self.start_stack(to)


def events_of(session):
    """Of a session with one thread and no break: as `Stack.events`, with each `Function`."""
    context = SessionContext(session)
    host = _Host(context)
    stack = Stack(host.lands_at, context.pointer_file(0) is not None)
    for part, _, ran, _ in slices(context, native.MODE_CALLS, None):
        host.pid, host.tsc = part.pid, part.tsc
        for *fields, count, _ in RECORD.iter_unpack(part.log):
            stack.instructions = ran + count
            stack.apply(Transfer(*fields))
        stack.instructions = ran + part.instructions
    stack.pop_from(0)
    return [(n, depth, context.function(f), called) for n, depth, f, called in stack.events]
