"""Sizes and times, read as people type them and written as people read them."""

from __future__ import annotations

import math
import re

from ptcap.errors import UsageError

_QUANTITY = r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-zµ]*)\s*"
_BYTES = {
    prefix + suffix: 1024**power
    for power, prefix in enumerate(["", "k", "m", "g", "t"])
    for suffix in (["", "b", "i", "ib"] if prefix else ["", "b"])
}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "": 1, "s": 1, "sec": 1}
_SECONDS |= {"m": 60, "min": 60, "h": 3600}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `4M`, `4MiB` or `4096k`. K is 1024."""
    if isinstance(size, int) and size >= 0:
        return size
    match = re.fullmatch(_QUANTITY, str(size).lower())
    if not match or match[2] not in _BYTES:
        raise UsageError(f"{size!r} is not a size", remedy="write it like 64K, 4M or 1GiB")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_time(time: float | str) -> float:
    """Seconds, from a number or from text such as `250ms` or `2s`."""
    if isinstance(time, int | float) and 0 <= time < math.inf:
        return float(time)
    match = re.fullmatch(_QUANTITY, str(time).lower())
    if not match or match[2] not in _SECONDS:
        raise UsageError(f"{time!r} is not a time", remedy="write it like 250ms, 2s or 5min")
    return float(match[1]) * _SECONDS[match[2]]


def format_size(size: int) -> str:
    """`size` bytes in the largest binary unit that it fills."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"
