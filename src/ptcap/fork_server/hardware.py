"""Counts the edges of children that run natively, by decoding their Intel PT."""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.capture.hardware.direct.run_traces import RunTraces
from ptcap.capture.host import machine
from ptcap.capture.target import procfs
from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.code_regions import Names, Region
from ptcap.decode.cpu_quirks import errata_of
from ptcap.decode.following import NO_STOP
from ptcap.decode.model import Image
from ptcap.errors import UnavailableError, UsageError
from ptcap.reader.model import PSB, Cpu
from ptcap.reader.session.identity import identity_of_file

if TYPE_CHECKING:
    from ptcap.capture.forking.messages import Held

_CHUNK = 1 << 20  # of code that is read at once
_NO_CLOCK = 0, 0, 0, 0, 0
_UNCOVERED = Names(Image("[uncovered]"))
_NOWHERE = Region(_UNCOVERED, 0, 1, b"")
_NOWHERE.is_uncovered = True


class HardwareCollector:
    """Raises PtcapError. The server must be idle, with no child."""

    def __init__(self, held: Held, total: mmap.mmap) -> None:
        """Every run's edges are also added to `total`."""
        self._total = total
        with contextlib.ExitStack() as stack:
            self._code = code = stack.enter_context(contextlib.closing(_Code(held)))
            self._traces = RunTraces(held.pid, list(code.covered), code.covered_areas)
            stack.callback(self._traces.close)
            self.descriptor = self._traces.descriptor  # readable when it is time to drain
            code.traced = self._traces.filters
            self._errata = errata_of(_cpu(), is_filtered=bool(code.traced))
            self._always_runs = any(held.fork_point in span for span in code.covered)
            self._flow: native.Flow | None = None
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def begin(self) -> None:
        self._traces.begin()

    def drain(self) -> None:
        """Only a copy is made, since the CPU writes trace faster than it can be decoded."""
        self._traces.drain()

    def finish(self, bitmap: memoryview) -> bool:
        """Add the run's edges. False if that may not be all of them."""
        trace, is_whole = self._traces.finish()
        is_complete = self._count(trace, bitmap) and is_whole
        if not is_complete:
            self._flow = None
        return is_complete

    def _count(self, trace: bytearray, bitmap: memoryview) -> bool:
        """One flow serves run after run, as a persistent child's trace has no PSB at each start.

        A new flow skips to a PSB. That loses nothing: it is made only for a new child, and the
        driver has the CPU write one when a task's copy of the event first starts.
        """
        if flow := self._flow:
            flow.go_on_with(trace)
        elif PSB in trace:
            settings = native.MODE_COVERAGE, NO_STOP, self._errata, True, _NO_CLOCK, 0, ()
            flow = self._flow = native.Flow(trace, self._code, *settings)
        else:
            return False
        stop, instructions, has_gaps = native.STOP_FULL, 0, False
        while stop != native.STOP_END:
            stop = flow.run(NO_STOP)
            gaps, _, ran = flow.take()
            instructions, has_gaps = instructions + ran, has_gaps or bool(gaps)
        counts = flow.take_coverage()
        counts.add_to(bitmap)
        counts.add_to(self._total)
        return not has_gaps and bool(instructions or not self._always_runs)


class _Code:
    """The server's code, which is also its children's. The flow asks for it as it meets it."""

    def __init__(self, held: Held) -> None:
        self.covered: dict[range, Names] = {}
        self.covered_areas: list[procfs.Area] = []
        self.traced: list[range] = []
        self._areas = procfs.executable_areas(held.pid)
        self._regions: dict[tuple[int, int], Region] = {}
        names: dict[str, Names] = {}
        for place in held.places:
            if not (areas := [area for area in self._areas if place.spans([area])]):
                raise UsageError(
                    f"{place.path} is not loaded at the fork point, so the CPU cannot filter on it",
                    remedy="preload it, give a later --fork-at, or pass --backend software",
                )
            if place.path not in names:
                identity = identity_of_file(Path(place.path))
                names[place.path] = Names(Image(place.path, content=identity))
            self.covered |= dict.fromkeys(place.spans(areas), names[place.path])
            self.covered_areas += areas
        try:
            self._memory = os.open(f"/proc/{held.pid}/mem", os.O_RDONLY)
        except OSError as error:
            raise UnavailableError(
                f"cannot read the fork server's code: {error.strerror}",
                remedy="pass --backend software",
            ) from None

    def close(self) -> None:
        os.close(self._memory)

    def locate(self, address: int, straddling: bool, /) -> tuple[Region, int]:
        area = next((area for area in self._areas if area.start <= address < area.end), None)
        if not area:
            return _NOWHERE, address
        chunk = address & -_CHUNK
        edges = [area.start, area.end, chunk, chunk + _CHUNK]
        edges += (edge for span in self.covered for edge in (span.start, span.stop))
        start = address if straddling else max(edge for edge in edges if edge <= address)
        size = 1 if straddling else min(edge for edge in edges if edge > address) - start
        if not (region := self._regions.get((start, size))):
            names = next((of for span, of in self.covered.items() if start in span), _UNCOVERED)
            code = self._read(start, x86.LONGEST_INSTRUCTION if straddling else size)
            if straddling and x86.scan_block(code, 1, 64)[1] == native.ENDS_STRADDLING:
                code = b""
            region = Region(names, start - area.start + area.offset, size, code)
            region.is_uncovered = names is _UNCOVERED
            self._regions[start, size] = region
        return region, start

    def is_filtered_out(self, address: int, /) -> bool:
        return bool(self.traced) and not any(address in span for span in self.traced)

    def _read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):  # as for the vsyscall page
            return b""


def _cpu() -> Cpu:
    fields = machine.cpu()
    numbers = (fields.get(key, "") for key in ("cpu family", "model", "stepping"))
    return Cpu(fields.get("vendor_id", ""), *(int(n) if n.isdigit() else 0 for n in numbers))
