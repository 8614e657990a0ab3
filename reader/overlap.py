"""Where a snapshot or a sample stops repeating the one before it.

The rule is that of perf's intel_pt_find_overlap, so that both decode the same bytes.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator

PSB = b"\x02\x82" * 8
MAX_PADDING = 7
TSC_SIZE = 8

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

Trace = bytes | mmap.mmap


def find_new(trace: Trace, old: range, new: range, have_tsc: bool) -> tuple[int, bool]:
    """Where the bytes in `new` that are not in `old` start, and whether they follow on from it."""
    start = trace.find(PSB, new.start, new.stop)
    if start < 0:
        return new.stop, False
    new = range(start, new.stop)
    return _by_time(trace, old, new) if have_tsc else _by_content(trace, old, new)


def _psbs(trace: Trace, within: range) -> Iterator[int]:
    at = trace.find(PSB, within.start, within.stop)
    while at >= 0:
        yield at
        at = trace.find(PSB, at + len(PSB), within.stop)


def _tsc_after(trace: Trace, psb: int, end: int) -> tuple[int, int] | None:
    """The value and the offset of the TSC packet in the PSB+ at `psb`."""
    match = _UP_TO_TSC.match(trace, psb + len(PSB), end)
    return (int.from_bytes(match[1], "little"), match.end() - TSC_SIZE) if match else None


def _by_time(trace: Trace, old: range, new: range) -> tuple[int, bool]:
    last = trace.rfind(PSB, old.start, old.stop)
    found = _tsc_after(trace, last, old.stop) if last >= 0 else None
    if last >= 0 and not found:  # the last PSB+ is cut short
        last = trace.rfind(PSB, old.start, last)
        found = _tsc_after(trace, last, old.stop) if last >= 0 else None
    if not found:
        return new.start, False
    old_tsc, old_at = found
    for psb in _psbs(trace, new):
        if found := _tsc_after(trace, psb, new.stop):
            tsc, at = found
            if tsc == old_tsc and (shared := _shared(trace, old_at, old.stop, at, new.stop)):
                return at + shared, True
            if 0 < (tsc - old_tsc) % (1 << 56) < 1 << 55:
                return psb, False
    return new.stop, False


def _by_content(trace: Trace, old: range, new: range) -> tuple[int, bool]:
    earliest = max(old.start, old.stop - len(new) - MAX_PADDING)
    for psb in _psbs(trace, range(earliest, old.stop)):
        if shared := _shared(trace, psb, old.stop, new.start, new.stop):
            return new.start + shared, True
    return new.start, False


def _shared(trace: Trace, old: int, old_end: int, new: int, new_end: int) -> int:
    """The length of the old bytes, less their padding, if the new ones start with them; or 0."""
    tail = trace[max(old, old_end - MAX_PADDING) : old_end]
    size = old_end - old - (len(tail) - len(tail.rstrip(b"\0")))
    if new + size > new_end:
        return 0
    done, step = 0, 64  # most candidates differ early
    while done < size:
        upto = min(size, done + step)
        if trace[old + done : old + upto] != trace[new + done : new + upto]:
            return 0
        done, step = upto, min(step * 4, 1 << 20)
    while old + size < old_end and new + size < new_end and not trace[new + size]:
        size += 1
    return size
