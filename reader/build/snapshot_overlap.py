"""Where a snapshot or a sample stops repeating the one before it.

The rule is that of perf's intel_pt_find_overlap, so that both decode the same bytes, except that
perf drops the start of a snapshot that adjoins the last one.

The two are matched by the TSC of a PSB+, or by content where there is no TSC. Without a match, the
new bytes start at the first PSB.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator

from ptcap.reader.model import PSB

MAX_PADDING = 7
TSC_SIZE = 8
TSC_RANGE = 1 << 56
MAX_COMPARISONS = 64  # of each byte; only a made-up trace needs more

# The packets that can come between a PSB and its TSC packet, and then that packet.
_UP_TO_TSC = re.compile(
    rb"""(?: \x00                                   # PAD
           | [\x99\x59] .                           # MODE, MTC
           | \x02 (?: \x03.{2} | \x43.{6} | \xc8.{5} | \x73.{5} | \xc3\x88.{8} )
                                                    # CBR, PIP, VMCS, TMA, MNT
           | \x1d | \x3d.{2} | \x5d.{4} | [\x7d\x9d].{6} | \xdd.{8}     # FUP
           | [%b] | [%b] [%b]{0,8} [%b]             # CYC, without and with more bytes
         ){0,256}+ \x19 (.{7})"""
    % tuple(
        b"".join(b"\\x%02x" % byte for byte in range(256) if byte & mask == value)
        for mask, value in ((7, 3), (7, 7), (1, 1), (1, 0))
    ),
    re.VERBOSE | re.DOTALL,
)


class Overlaps:
    """Takes the windows of one stream in order, each a range of `trace`."""

    def __init__(self, trace: mmap.mmap, have_tsc: bool) -> None:
        self._trace = trace
        self._have_tsc = have_tsc
        self._old = range(0)  # the last window that had anything new
        self._old_tsc: tuple[int, int] | None = None
        self._allowance = 0

    def find_new(self, window: range, *, adjoins: bool) -> tuple[int, bool]:
        """Where its new bytes start, and whether they follow on from those before.

        Until its ring wraps, perf writes only what is new, and the window `adjoins` the last.
        """
        start, continues = window.start, False
        if adjoins and self._old.stop == window.start:
            continues, window = True, range(self._old.start, window.stop)
        elif self._old:
            new = range(next(self._psbs(window), window.stop), window.stop)
            self._allowance = MAX_COMPARISONS * len(new)
            start, continues = self._by_time(new) if self._have_tsc else self._by_content(new)
        if start < window.stop:
            self._old = window
            self._old_tsc = self._last_tsc(window) if self._have_tsc else None
        return start, continues

    def _psbs(self, within: range) -> Iterator[int]:
        at = self._trace.find(PSB, within.start, within.stop)
        while at >= 0:
            yield at
            at = self._trace.find(PSB, at + len(PSB), within.stop)

    def _tsc_after(self, psb: int, end: int) -> tuple[int, int] | None:
        """The value and the offset of the TSC packet in the PSB+ at `psb`."""
        match = _UP_TO_TSC.match(self._trace, psb + len(PSB), end)
        return (int.from_bytes(match[1], "little"), match.end() - TSC_SIZE) if match else None

    def _last_tsc(self, window: range) -> tuple[int, int] | None:
        psb = window.stop
        for _ in range(2):  # the last PSB+ may be cut short
            psb = self._trace.rfind(PSB, window.start, psb)
            if psb < 0:
                break
            if found := self._tsc_after(psb, window.stop):
                return found
        return None

    def _by_time(self, new: range) -> tuple[int, bool]:
        if not self._old_tsc:
            return new.start, False
        old_tsc, old_at = self._old_tsc
        for psb in self._psbs(new):
            if found := self._tsc_after(psb, new.stop):
                tsc, at = found
                if tsc == old_tsc and (shared := self._shared(old_at, at, new.stop)):
                    return at + shared, True
                if 0 < (tsc - old_tsc) % TSC_RANGE < TSC_RANGE // 2:
                    return psb, False
        return new.stop, False

    def _by_content(self, new: range) -> tuple[int, bool]:
        earliest = max(self._old.start, self._old.stop - len(new) - MAX_PADDING)
        for psb in self._psbs(range(earliest, self._old.stop)):
            if shared := self._shared(psb, new.start, new.stop):
                return new.start + shared, True
        return new.start, False

    def _shared(self, old: int, new: int, new_end: int) -> int:
        """How many bytes there are from `old` on, less padding, if they are at `new` too; or 0."""
        trace, old_end = self._trace, self._old.stop
        tail = trace[max(old, old_end - MAX_PADDING) : old_end]
        size = old_end - old - (len(tail) - len(tail.rstrip(b"\0")))
        if new + size > new_end:
            return 0
        # A loop repeats itself, so the ends differ sooner than the starts do.
        end, step = size, 64
        while end:
            start = max(0, end - step)
            self._allowance -= end - start
            same = trace[old + start : old + end] == trace[new + start : new + end]
            if not same or (start and self._allowance < 0):
                return 0
            end, step = start, min(step * 4, 1 << 20)
        while old + size < old_end and new + size < new_end and not trace[new + size]:
            size += 1
        return size
