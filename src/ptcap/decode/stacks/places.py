"""Addresses and frames as people read them: with functions, lines and inlined calls."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.model import Function, InlinedFunction

if TYPE_CHECKING:
    from ptcap.decode.code_regions import Region
    from ptcap.decode.following import SessionContext
    from ptcap.decode.records import StackFrame
    from ptcap.elf.source_lines import SourceLine

_INTERRUPTING = (native.FRAME_HANDLER, native.FRAME_RESTORER)


class Place(NamedTuple):
    """An address, which is at `offset` in the function's image."""

    address: int
    function: Function
    offset: int
    source: SourceLine | None

    def __str__(self) -> str:
        distance = self.offset - self.function.offset if self.function.size else 0
        return f"{self.function.name}{distance:+#x}" if distance else self.function.name


class Frame(NamedTuple):
    """A function on the stack, with the `place` that it had come to, if that is known."""

    function: Function
    place: Place | None

    @property
    def is_guess(self) -> bool:
        """Whether the trace left open if this frame, and those within it, are the right ones."""
        return isinstance(self, _GuessedFrame)


class _GuessedFrame(Frame):
    __slots__ = ()


class Places:
    """Those of one process at one time. Without `sources` it reads no DWARF."""

    def __init__(self, context: SessionContext, pid: int, tsc: int, sources: bool) -> None:
        self._context = context
        self._pid, self._time = pid, context.time(tsc)
        self._sources = sources
        self._frames: dict[tuple[int, bool], list[Place]] = {}

    def locate(self, address: int) -> tuple[Region, int]:
        """Its region, and its offset there."""
        region, start = self._context.memory.locate(self._pid, self._time, address)
        return region, address - start

    def within(self, address: int, region: Region, offset: int) -> Place:
        function, offset = region.function_at(offset), region.offset + offset
        file = self._context.file(function.image) if self._sources else None
        linked = file.address_of(offset) if file else None
        source = file.line_at(linked) if file and linked is not None else None
        return Place(address, function, offset, source)

    def stack(self, frames: list[StackFrame], address: int, has_run: bool) -> list[Frame]:
        """Innermost first. The top one is at `address`, or if it `has_run`, just before."""
        stack: list[Frame] = []
        for frame in reversed(frames):
            function = self._context.function(frame.function)
            if (address, has_run) not in self._frames:
                self._frames[address, has_run] = self._nested_at(address, has_run)
            *inlined, own = self._frames[address, has_run]
            is_known = own.function == function
            stack += [Frame(place.function, place) for place in inlined if is_known]
            kind = _GuessedFrame if frame.is_guess else Frame
            stack.append(kind(function, own if is_known else None))
            address, has_run = frame.return_address, frame.kind not in _INTERRUPTING
        return stack

    def _nested_at(self, address: int, has_run: bool) -> list[Place]:
        """One for each inlined call, innermost first, and one for the function that has them."""
        back = min(has_run, address)
        _, function, offset, source = self.within(address, *self.locate(address - back))
        file = self._context.file(function.image) if self._sources else None
        linked = file.address_of(offset) if file else None
        places = []
        for call in reversed(file.inlined_at(linked)[0]) if file and linked is not None else ():
            inlined = InlinedFunction(call.name, function.image, 0, 0)
            places.append(Place(address, inlined, offset + back, source))
            source = call.call_site
        return [*places, Place(address, function, offset + back, source)]
