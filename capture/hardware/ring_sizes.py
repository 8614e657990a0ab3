"""How large the rings are: as large as is useful, within what this user may lock."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import NamedTuple

from ptcap.capture.host import locked_memory
from ptcap.errors import UnavailableError

KIB, MIB = 1 << 10, 1 << 20
SMALLEST_AUX, LARGEST_AUX = 8 * KIB, 1 << 30
LARGEST_CONTIGUOUS = 4 * MIB  # that the kernel's page allocator gives
_SMALLEST_DATA = 16 * KIB
_IDLE = 128 * KIB  # for a CPU that the target reaches only by changing its own affinity


class Sizes(NamedTuple):
    """One buffer: the ring for records and the ring for trace. Both are powers of two."""

    data: int
    aux: int

    @property
    def locked(self) -> int:
        return mmap.PAGESIZE + self.data + self.aux

    @property
    def idle(self) -> Sizes:
        return Sizes(min(self.data, _IDLE), min(self.aux, _IDLE))


class Demand(NamedTuple):
    """What a recording asks for."""

    busy: int  # buffers that the target is expected to fill
    idle: int  # the others
    aux: int | None  # a size that may not be lowered
    option: str | None  # the option that set it
    sample_size: int  # of the trace inside each sample record; 0 without samples
    reserved: int  # what the recording locks besides
    expected: int | None = None  # the most trace that earlier runs have made
    machine_wide: bool = False  # whether every context switch on the machine is recorded

    def total(self, sizes: Sizes) -> int:
        return self.busy * sizes.locked + self.idle * sizes.idle.locked + self.reserved

    def choices(self) -> list[Sizes]:
        """Sizes to try in turn: other recordings share the budget, and memory may be short."""
        budget = locked_memory.budget()
        fitting = [sizes for sizes in self._all() if budget is None or self.total(sizes) <= budget]
        if not fitting:
            raise self.refusal()
        return fitting

    def refusal(self) -> UnavailableError:
        return locked_memory.explain_refusal(min(map(self.total, self._all())), option=self.option)

    def _all(self) -> Iterator[Sizes]:
        if self.sample_size:
            aux = power_of_two(self.aux or self.sample_size)
            smallest = max(_SMALLEST_DATA, power_of_two(2 * self.sample_size))
            yield from (Sizes(data, aux) for data in _halving(4 * MIB, smallest))
        elif self.aux:
            aux = power_of_two(self.aux)
            yield from (Sizes(data, aux) for data in _halving(self._ample(aux), _SMALLEST_DATA))
        else:
            useful = 128 * MIB // self.busy
            if self.expected is not None:  # allocating a large ring takes longer than a short run
                useful = min(useful, self.expected)
            wanted = _between(4 * MIB, power_of_two(useful), 16 * MIB)
            for aux in _halving(wanted, SMALLEST_AUX):
                least = _between(_SMALLEST_DATA, aux // 4, 256 * KIB)
                yield from (Sizes(data, aux) for data in dict.fromkeys((self._ample(aux), least)))

    def _ample(self, aux: int) -> int:
        """A ring for records that is unlikely to fill."""
        if self.machine_wide:
            return _between(MIB, power_of_two(64 * MIB // self.busy), 8 * MIB)
        return _between(256 * KIB, aux // 16, 2 * MIB)


def power_of_two(size: int) -> int:
    """The smallest ring that holds `size` bytes."""
    return max(SMALLEST_AUX, 1 << (size - 1).bit_length())


def _between(least: int, size: int, most: int) -> int:
    return max(least, min(size, most))


def _halving(largest: int, smallest: int) -> Iterator[int]:
    while largest >= smallest:
        yield largest
        largest //= 2
