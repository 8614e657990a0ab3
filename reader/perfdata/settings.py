"""What decoders need to know about a recording, from its attrs, features and AUXTRACE_INFO."""

import re
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptcap.reader.model import SOFTWARE_CPU, Clock, Cpu, PtConfig
from ptcap.reader.perfdata.attrs import Attr, parse_attr
from ptcap.reader.perfdata.event_attr import Flag
from ptcap.reader.perfdata.records import TimeConv, text

# The intel_pt event's config has the layout of IA32_RTIT_CTL.
PASS_THROUGH, CYC, MTC, TSC, NORETCOMP, PTW, BRANCH = (1 << n for n in (0, 1, 9, 10, 11, 12, 13))
MTC_PERIOD_SHIFT = 14
ANY_PMU_TYPE = 8  # where no kernel gave one


class PtInfo(NamedTuple):
    """The words of Intel PT's AUXTRACE_INFO, in the order of perf's util/intel-pt.h."""

    pmu_type: int
    time_shift: int
    time_mult: int
    time_zero: int
    cap_user_time_zero: int
    tsc_bit: int
    noretcomp_bit: int
    have_sched_switch: int
    snapshot_mode: int
    per_cpu_mmaps: int
    mtc_bit: int
    mtc_freq_bits: int
    tsc_ctc_n: int
    tsc_ctc_d: int
    cyc_bit: int
    max_nonturbo_ratio: int
    filter_str_len: int


PT_INFO = struct.Struct(f"<{len(PtInfo._fields)}Q")


def parse_info(priv: bytes) -> PtInfo:
    """The words that an older perf does not write are zero."""
    return PtInfo._make(PT_INFO.unpack_from(priv.ljust(PT_INFO.size, b"\0")))


def pt_config(priv: bytes, attrs: Iterable[Attr]) -> PtConfig:
    info = parse_info(priv)
    attr = next((attr for attr in attrs if attr.type == info.pmu_type), parse_attr(b"", b""))
    config = attr.config
    return PtConfig(
        config=config,
        tsc=bool(config & TSC),
        mtc=bool(config & MTC),
        mtc_period=config >> MTC_PERIOD_SHIFT & 0xF,
        cyc=bool(config & CYC),
        noretcomp=bool(config & NORETCOMP),
        branch=bool(config & BRANCH or not config & PASS_THROUGH),
        ptwrite=bool(config & PTW),
        user=not attr.flags & Flag.EXCLUDE_USER,
        kernel=not attr.flags & Flag.EXCLUDE_KERNEL,
        pmu_type=attr.type,
        tsc_ctc_numerator=info.tsc_ctc_n,
        tsc_ctc_denominator=info.tsc_ctc_d,
        nominal_ratio=info.max_nonturbo_ratio,
        filter=text(priv[PT_INFO.size :][: info.filter_str_len]) or None,
    )


def clock(info: PtInfo, conversion: TimeConv | None) -> Clock | None:
    """None where the kernel published no conversion."""
    found = Clock(info.time_shift, info.time_mult, info.time_zero)
    if conversion and (conversion.time_mask or not (info.cap_user_time_zero and info.time_mult)):
        found = Clock(*conversion)
    elif not info.cap_user_time_zero:
        return None
    return found if found.mult and found.shift < 64 else None


def cpu(cpuid: str | None, attrs: Sequence[Attr], config: PtConfig) -> Cpu | None:
    """From perf's `GenuineIntel,6,78,3`.

    A cut file lacks that. One of the software backend's still shows by its only event, which has
    an id that the kernel never gave and none of a processor's clock ratios.
    """
    if match := re.fullmatch(r"([^,]*),([0-9]{1,5}),([0-9]{1,5}),([0-9]{1,5})", cpuid or ""):
        return Cpu(match[1], int(match[2]), int(match[3]), int(match[4]))
    is_made_up = [list(attr.ids) for attr in attrs] == [[1]] and config.config & PASS_THROUGH
    has_ratios = config.nominal_ratio or config.tsc_ctc_numerator
    return SOFTWARE_CPU if is_made_up and not (cpuid or has_ratios) else None
