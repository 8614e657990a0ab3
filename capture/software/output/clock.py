"""The relation between the TSC, which traced threads read, and the times of perf's records."""

from __future__ import annotations

import time

from ptcap.capture.host._native import read_tsc

_SHIFT = 31
_LEAST_SPAN_NS = 5_000_000


def _sample() -> tuple[int, int]:
    """The TSC and CLOCK_MONOTONIC at one moment: the tightest of a few readings."""
    readings = [(read_tsc(), time.monotonic_ns(), read_tsc()) for _ in range(5)]
    before, now, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2, now


_FIRST = _sample()  # the imports that follow give the span, so nobody waits for it


class Clock:
    """Converts the TSC to CLOCK_MONOTONIC, at the rate measured since this module was loaded."""

    def __init__(self) -> None:
        if (missing := _FIRST[1] + _LEAST_SPAN_NS - time.monotonic_ns()) > 0:
            time.sleep(missing / 1e9)
        tsc, now = _sample()
        self._mult = ((now - _FIRST[1]) << _SHIFT) // (tsc - _FIRST[0])
        self._zero = now - (tsc * self._mult >> _SHIFT)
        self.conversion = (_SHIFT, self._mult, self._zero % 2**64)

    def nanoseconds(self, tsc: int) -> int:
        return self._zero + (tsc * self._mult >> _SHIFT)

    def seconds(self, tsc: int) -> float:
        """As `time.monotonic` counts them."""
        return self.nanoseconds(tsc) / 1e9
