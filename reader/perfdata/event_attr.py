"""struct perf_event_attr, as the kernel takes it and as perf.data holds it."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

# PERF_ATTR_SIZE_VER6, the largest that every perf since 5.5 reads. The second field is its size.
_LAYOUT = struct.Struct("<IIQQQQQIIQQQQ8xQI4xI4x")


class Flag(enum.IntEnum):
    """The bit fields."""

    DISABLED = 1 << 0
    INHERIT = 1 << 1
    EXCLUDE_USER = 1 << 4
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_HV = 1 << 6
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQ = 1 << 10
    ENABLE_ON_EXEC = 1 << 12
    TASK = 1 << 13
    WATERMARK = 1 << 14
    SAMPLE_ID_ALL = 1 << 18
    EXCLUDE_GUEST = 1 << 20
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    CONTEXT_SWITCH = 1 << 26
    BUILD_ID = 1 << 34
    REMOVE_ON_EXEC = 1 << 36

    USER_ONLY = EXCLUDE_KERNEL | EXCLUDE_HV


class EventAttr(NamedTuple):
    """The fields that ptcap sets or reads."""

    type: int
    config: int
    sample_period: int = 0
    sample_type: int = 0
    read_format: int = 0
    flags: int = 0
    wakeup_watermark: int = 0
    bp_type: int = 0
    bp_addr: int = 0  # for other events these two are config1 and config2
    bp_len: int = 0
    branch_sample_type: int = 0
    sample_regs_user: int = 0
    sample_regs_intr: int = 0
    aux_watermark: int = 0
    aux_sample_size: int = 0

    @classmethod
    def unpack(cls, raw: bytes) -> EventAttr:
        """An attr of any size: the fields that an older perf lacks are zero."""
        kind, _, *fields = _LAYOUT.unpack_from(raw.ljust(_LAYOUT.size, b"\0"))
        return cls(kind, *fields)

    def pack(self) -> bytes:
        return _LAYOUT.pack(self.type, _LAYOUT.size, *self[1:])
