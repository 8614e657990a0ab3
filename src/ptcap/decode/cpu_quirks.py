"""What decoding must know about the processor that recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.decode import _native as native

if TYPE_CHECKING:
    from ptcap.reader import Session
    from ptcap.reader.model import Cpu

BUS_HERTZ = 100_000_000

# Models of family 6, by Intel's specification updates.
_BROADWELL = {0x3D, 0x47, 0x4F, 0x56}
_SKYLAKE_CLIENT = {0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6}
_BEFORE_ALDER_LAKE = _SKYLAKE_CLIENT | {0x55, 0x66, 0x6A, 0x6C, 0x7D, 0x7E, 0x8C, 0x8D, 0xA7, 0xA8}
_SERVERS = {(6, model) for model in (0x55, 0x6A, 0x6C, 0x8F, 0xAD, 0xAE, 0xCF)} | {(0x13, 1)}


def errata(session: Session) -> int:
    return errata_of(session.cpu, is_filtered=bool(session.config.filter))


def errata_of(cpu: Cpu | None, *, is_filtered: bool) -> int:
    if not cpu or cpu.vendor != "GenuineIntel":
        return 0
    model = cpu.model if cpu.family == 6 else 0
    if model in _BROADWELL:
        return native.ERRATUM_BDM64
    found = native.ERRATUM_SKD022  # only a kernel trace can meet it
    if model in _SKYLAKE_CLIENT:
        found |= native.ERRATUM_SKD007
    if model in _BEFORE_ALDER_LAKE and is_filtered:
        found |= native.ERRATUM_SKL014
    if (cpu.family, cpu.model) in _SERVERS:
        found |= native.ERRATUM_SKZ84
    return found


def clock_settings(session: Session, reference: int) -> tuple[int, int, int, int, int]:
    """ClockSettings, of clock.h."""
    config, clock = session.config, session.clock
    nominal = config.nominal_ratio
    if clock and not nominal:
        nominal = round((10**9 << clock.shift) / clock.mult / BUS_HERTZ)
    return (
        reference,
        config.mtc_period,
        config.tsc_ctc_numerator,
        config.tsc_ctc_denominator,
        nominal,
    )
