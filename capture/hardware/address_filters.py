"""--filter, put so that the kernel finds the code that is meant.

For a file that is mapped already, perf_addr_filter_apply() takes the first mapping that holds the
filter's offset or ends at it, executable or not. With GNU ld, the mapping of the headers ends
where the code begins, and the CPU would trace every address from there up. With lld it includes
the start of the code, and the CPU would trace nothing.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ptcap.capture.target import procfs
from ptcap.capture.target.process import Target
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.capture.target.code_places import Place


def fit(places: Sequence[Place], target: Target) -> tuple[Place, ...]:
    """Each place as it is, or a byte shorter, or with the `address` by which it must go."""
    maps = b""
    if target.seized or target.mode != "run":  # an exec, like any later mapping, is handled well
        with contextlib.suppress(OSError):
            maps = procfs.read(target.tid, "maps")
    return tuple(_fit(place._replace(address=None), maps) for place in places)


def refit(places: Sequence[Place], pid: int) -> tuple[Place, ...] | None:
    """Likewise, now that `pid` has mapped them. None if one would be right for it alone."""
    maps = procfs.read(pid, "maps")
    fitted = tuple(place if place.address is not None else _fit(place, maps) for place in places)
    is_same = [new.address == old.address for new, old in zip(fitted, places, strict=True)]
    return fitted if maps and all(is_same) else None


def _fit(place: Place, maps: bytes) -> Place:
    for area in procfs.parse_executable_areas(maps):
        for span in place.spans([area]):
            rivals = list(_mapped_below(area, maps))
            shorter = place._replace(offset=place.offset + 1, size=place.size - 1)
            for choice in (place, shorter):
                end = choice.offset + choice.size
                if choice.size and not any(a <= end and choice.offset <= b for a, b in rivals):
                    return choice
            return place._replace(address=span.start)
    return place


def _mapped_below(area: procfs.Area, maps: bytes) -> Iterator[tuple[int, int]]:
    """The offsets at which each lower mapping of the same file starts and ends."""
    for line in maps.split(b"\n")[:-1]:
        span, _, offset, device, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split(b"-"))
        file = os.makedev(*(int(part, 16) for part in device.split(b":"))), int(inode)
        if start < area.start and file == (area.device, area.inode):
            yield int(offset, 16), int(offset, 16) + end - start


@contextlib.contextmanager
def for_kernel(places: Sequence[Place], pid: int) -> Iterator[bytes]:
    """The text for IOC_SET_FILTER. Files go by descriptor, as a path may have a space or comma."""
    with contextlib.ExitStack() as files:
        ranges = []
        for place in places:
            if place.address is None:
                files.callback(os.close, file := _open(place, pid))
                ranges.append(f"filter {place.offset:#x}/{place.size:#x}@/proc/self/fd/{file}")
            else:
                ranges.append(f"filter {place.address:#x}/{place.size:#x}")
        yield ",".join(ranges).encode()


def _open(place: Place, pid: int) -> int:
    area = next(filter(place.is_in, procfs.executable_areas(pid)), None)
    file = procfs.open_area(pid, area) if area else None
    try:
        return os.open(place.path, os.O_PATH) if file is None else file
    except OSError as error:
        raise UsageError(
            f"cannot filter on {place.path}: {error.strerror}",
            remedy="record with sudo, which can reach any file that is mapped",
        ) from None
