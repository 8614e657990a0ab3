"""All the translated code of one process: its home, its private unit and its shared ones."""

from __future__ import annotations

import contextlib
import errno
import mmap
from collections.abc import Callable
from copy import copy

from ptcap.capture.software.code.address_space import Listener, Region, Space
from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.translator import _native
from ptcap.capture.software.translator.mapping import EXECUTABLE, map_path, path_for
from ptcap.capture.software.translator.process_memory import Memory
from ptcap.capture.software.translator.shared_unit import Read, SharedUnit
from ptcap.capture.software.translator.unit import Unit

_BELOW_HOME, _ABOVE_HOME = 2 << 30, 8 << 30  # the units' room, and the areas'
_NOWHERE = range(0)
_NO_LANDING = (1 << 63).to_bytes(8, "little")  # as UNIT_NEGATED


class Binding:
    """A shared unit, mapped at `span`. It stays there once it has been let go of its `code`."""

    def __init__(self, unit: SharedUnit, read: Read, span: range) -> None:
        self.unit, self.read, self.span = unit, read, span
        self.base, self.code = 0, _NOWHERE


class CodeCache(Listener):
    """`on_unbind` must get running threads out of a unit whose code has gone."""

    def __init__(self, space: Space, memory: Memory, on_unbind: Callable[[], None]) -> None:
        self.memory, self.home, self.private = memory, memory.home, memory.private
        self.private.space = space
        self._floor, address = self.private.shared.address, self.home.address
        self.bindings: list[Binding] = []
        self.changes = 0  # to the bindings
        self.unshared: set[Region] = set()  # those that could be shared, but were not
        self.wanted_landing = 0  # the target of the last indirect branch to have stopped
        self._space, self._on_unbind = space, on_unbind
        self.home.guard(address - _BELOW_HOME, address + _ABOVE_HOME)
        for region in space.regions:
            self.found(region.area.start, region.area.end)
        space.listener = self

    def inherit(self, parent: CodeCache, *, bindings: bool) -> None:
        """Take over from a fork's parent, whose shared units the child has mapped as well."""
        self.home.inherit_guards(parent.home)
        self._floor = parent._floor
        self.bindings = list(map(copy, parent.bindings)) if bindings else []
        for index, binding in enumerate(self.bindings):
            self.home.list_unit(index, binding.code, binding.span.start)

    @property
    def spans(self) -> list[range]:
        """What it has mapped in the process."""
        return [self.home.shared.span, self.private.shared.span, *(b.span for b in self.bindings)]

    def close(self) -> None:
        self._space.listener = Listener()

    def owns(self, address: int) -> bool:
        is_near = self._floor <= address <= self.home.address
        return is_near and any(address in span for span in self.spans)

    def found(self, start: int, end: int) -> None:
        self.home.guard(start, end)

    def changed(self, start: int, end: int, page: bytes | None) -> None:
        self.private.invalidate(start, end, page)
        self.unshared = {r for r in self.unshared if r.area.end <= start or end <= r.area.start}
        for binding in self.bindings:
            if start < binding.code.stop and binding.code.start < end:
                self.unbind(binding)

    def binding_for(self, ip: int) -> Binding | None:
        for binding in self.bindings:
            if ip in binding.code:
                return binding
        return None

    def unit_at(self, address: int) -> tuple[Unit, int, int]:
        """The unit that holds an address of the cache, the offset in it, and its base."""
        for binding in self.bindings:
            if address in binding.span:
                return binding.unit, address - binding.span.start, binding.base
        return self.private, (address - self.private.shared.address) % 2**32, 0

    def map_unit(
        self, call: Call, tid: int, unit: SharedUnit, read: Read, *, forks: bool
    ) -> Binding:
        """Have the process map a unit, which its `forks` may keep. Raises OSError if it cannot."""
        span = range(self._floor - unit.size, self._floor)
        if (
            span.start < self.home.address - _BELOW_HOME
            or len(self.bindings) == _native.MOST_BINDINGS
        ):
            raise OSError(errno.ENOMEM, "it has too much code")
        path = self.home.scratch(path_for(tid, unit.descriptor))
        try:
            map_path(call, self.home.address, path, span, EXECUTABLE, mmap.MAP_PRIVATE, forks=forks)
        except FileExistsError:
            self._floor = span.start  # the next may fit below
            raise
        self._floor = span.start
        self.bindings.append(binding := Binding(unit, read, span))
        self.home.list_unit(len(self.bindings) - 1, _NOWHERE, span.start)
        self.changes += 1
        return binding

    def bind(self, binding: Binding, code: range) -> None:
        """Let threads run this code in that unit. Its header becomes the process's own page."""
        base = code.start - binding.unit.shape.fixed_at
        self._space.write(binding.span.start, self.home.unit_header(base))
        binding.base, binding.code = base, code
        self._list(binding)

    def unbind(self, binding: Binding) -> None:
        binding.code = _NOWHERE
        self._list(binding)
        with contextlib.suppress(OSError):  # the process may be gone
            self._space.write(binding.span.start + _native.UNIT_NEGATED, _NO_LANDING)
        self._on_unbind()

    def clear_private_unit(self) -> None:
        """No thread may be in the cache."""
        self.home.forget_landings()
        self.private.clear()

    def _list(self, binding: Binding) -> None:
        self.home.list_unit(self.bindings.index(binding), binding.code, binding.span.start)
        self.changes += 1
