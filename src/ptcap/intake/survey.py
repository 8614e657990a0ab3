"""What the packets alone tell of a trace: how it was set up, and where it ran."""

from __future__ import annotations

from ptcap.decode import _native as native
from ptcap.decode.packet_scan import counts_in, packets_in
from ptcap.reader.build.from_parts import Parts, Piece, Trace
from ptcap.reader.build.streams import CONTINUOUS, SNAPSHOT, Owner
from ptcap.reader.model import PtConfig
from ptcap.reader.perfdata import settings
from ptcap.reader.perfdata.attrs import parse_attr
from ptcap.reader.perfdata.event_attr import Flag
from ptcap.reader.perfdata.writer import pt_attr

KERNEL_START = 1 << 63


def whole_trace(owner: Owner, pid: int | None, data: memoryview, reference: int = 0) -> Trace:
    """One that starts between PSBs is the end of a longer one, as a ring keeps it."""
    first = next(packets_in(data, ""), None)
    is_window = first and first.kind == "skipped" and any(data[: first.size])
    return Trace(owner, pid, [Piece(data, SNAPSHOT if is_window else CONTINUOUS, reference)])


class Survey:
    def __init__(self, parts: Parts) -> None:
        self.addresses: dict[int | None, set[int]] = {}
        """Those that the packets name, by process. A CPU's trace may be of any."""
        self.targets: set[int] = set()
        """Those that only a branch or a system call led to, and not an interrupt."""
        pieces = [(trace.pid, piece.data) for trace in parts.traces for piece in trace.pieces]
        self._kinds = set(counts_in(data for _, data in pieces))
        interrupted: set[int] = set()
        for pid, data in pieces:
            reached, stopped = (memoryview(each).cast("Q") for each in native.addresses_in(data))
            self.addresses.setdefault(pid, set()).update(reached, stopped)
            self.targets.update(reached)
            interrupted.update(stopped)
        self.everywhere = self.targets | interrupted
        self.targets -= interrupted

    def has(self, *kinds: str) -> bool:
        return not self._kinds.isdisjoint(kinds)

    def config(self) -> PtConfig:
        """MTC is left off: its packets cannot be read without two ratios that nothing gives."""
        bits = settings.TSC * self.has("TSC") | settings.CYC * self.has("CYC")
        bits |= settings.PTW * self.has("PTW")
        has_branches = self.has("TNT", "TIP", "TIP.PGE", "TIP.PGD")
        bits |= settings.BRANCH if has_branches else settings.PASS_THROUGH
        flags = Flag.EXCLUDE_KERNEL * (max(self.everywhere, default=0) < KERNEL_START)
        flags |= Flag.EXCLUDE_USER * (min(self.everywhere, default=0) >= KERNEL_START)
        found = settings.pt_config(b"", [parse_attr(pt_attr(0, bits, flags), b"")])
        return found._replace(pmu_type=settings.ANY_PMU_TYPE)
