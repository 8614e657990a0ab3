"""The plain values that describe a session."""

from pathlib import Path
from typing import NamedTuple

PROT_EXEC = 4
KERNEL_PID = -1
PSB = b"\x02\x82" * 8  # the packet at which decoding can begin
_U64 = (1 << 64) - 1
_NO_FILE = ("//", "[anon", "[heap", "[stack", "/dev/zero", "/anon_hugepage", "/SYSV", "/memfd:")


def is_generated(filename: str) -> bool:
    """Whether code mapped under this name, by perf or in /proc, is the program's own making.

    No ordinary file holds it, and neither does the kernel supply it.
    """
    return not filename or filename.startswith(_NO_FILE)


class Segment(NamedTuple):
    """A run of a stream's bytes that decodes without a break.

    `kind` is `continuous`, `snapshot` or `sample`. The last two can repeat earlier bytes, so:

        offset          new_offset                end
        |  seen before  |  new                    |

    `continues` says that the new bytes follow on from the new bytes before them, with nothing
    missing. `reference` is a TSC value from about the segment's time, or 0: it gives TSC packets
    their top 8 bits.

    Up to 7 zeros of perf's padding, which decode as PAD packets, stay at the end if no AUX record
    gives the length.
    """

    offset: int
    size: int
    kind: str
    reference: int
    new_offset: int
    continues: bool

    @property
    def end(self) -> int:
        return self.offset + self.size


class Mapping(NamedTuple):
    """Memory that a process mapped at `time`, which is 0 if that was before the recording.

    `pgoff` counts bytes, and `build_id` is in hex. `image` is the session's copy of the code, if
    it has one, and `image_offset` is where the byte at `addr` lies in it. The kernel has pid -1.
    """

    pid: int
    tid: int
    addr: int
    len: int
    pgoff: int
    prot: int
    flags: int
    filename: str
    build_id: str | None = None
    time: int = 0
    image: Path | None = None
    image_offset: int = 0

    @property
    def end(self) -> int:
        return self.addr + self.len

    @property
    def executable(self) -> bool:
        return bool(self.prot & PROT_EXEC)


class Target(NamedTuple):
    """What ptcap recorded. `cpus` are those that it was pinned to."""

    argv: list[str] | None
    pid: int | None
    returncode: int | None
    cpus: list[int] | None
    timed_out: bool
    signalled_tid: int | None = None  # the thread that took the fatal signal, if that was seen


class ProcessNote(NamedTuple):
    """What perf's records do not say: the arguments of an `exec`, or the status of an `exit`."""

    kind: str
    time: int
    pid: int
    argv: list[str] | None = None
    returncode: int | None = None


class Cpu(NamedTuple):
    """The processor that recorded, which decides the errata to allow for."""

    vendor: str
    family: int
    model: int
    stepping: int


SOFTWARE_CPU = Cpu("ptcap", 0, 0, 0)  # what a trace names that no processor wrote


class Clock(NamedTuple):
    """Converts between the TSC and the nanoseconds of side-band records."""

    shift: int
    mult: int
    zero: int
    cycles: int = 0
    mask: int = 0  # 0 unless the counter is a short one

    def to_time(self, tsc: int) -> int:
        if self.mask:
            tsc = self.cycles + ((tsc - self.cycles) & self.mask)
        return (self.zero + (tsc * self.mult >> self.shift)) & _U64

    def to_tsc(self, time: int) -> int:
        """The first TSC value that is not before `time`."""
        return -(-(((time - self.zero) & _U64) << self.shift) // self.mult) & _U64


class PtConfig(NamedTuple):
    """How the trace was set up. `config` is the intel_pt event's, and the flags are read from it.

    The TSC:CTC ratio and `nominal_ratio` are 0 where the recording does not give them.
    """

    config: int
    tsc: bool
    mtc: bool
    mtc_period: int
    cyc: bool
    noretcomp: bool
    branch: bool
    ptwrite: bool
    user: bool
    kernel: bool
    pmu_type: int
    tsc_ctc_numerator: int
    tsc_ctc_denominator: int
    nominal_ratio: int
    filter: str | None
