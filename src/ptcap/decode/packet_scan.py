"""The packets of a trace. They need no code, and what snapshots repeat is given once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import pieces
from ptcap.decode.cpu_quirks import errata

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ptcap.reader import Session, Stream

_KINDS = native.PACKET_KINDS.split()
_ADDRESSES = ("TIP", "TIP.PGE", "TIP.PGD", "FUP")
_COUNTED_AT_ONCE = 32 << 20

# The fields within each payload, by the SDM: name, first bit, width, and how far to shift left.
_LAYOUTS: dict[str, tuple[tuple[str, int, int, int], ...]] = {
    "MODE.Exec": (("cs.l", 0, 1, 0), ("cs.d", 1, 1, 0), ("if", 2, 1, 0)),
    "MODE.TSX": (("intx", 0, 1, 0), ("abort", 1, 1, 0)),
    "PIP": (("cr3", 1, 47, 5), ("nr", 0, 1, 0)),
    "VMCS": (("base", 0, 40, 12),),
    "TSC": (("tsc", 0, 56, 0),),
    "TMA": (("ctc", 0, 16, 0), ("fc", 24, 9, 0)),
    "MTC": (("ctc", 0, 8, 0),),
    "CYC": (("cycles", 0, 64, 0),),
    "CBR": (("ratio", 0, 8, 0),),
    "MNT": (("payload", 0, 64, 0),),
    "PTW": (("payload", 0, 64, 0),),
    "MWAIT": (("hints", 0, 32, 0), ("ext", 32, 32, 0)),
    "PWRE": (("state", 12, 4, 0), ("substate", 8, 4, 0), ("hw", 7, 1, 0)),
    "PWRX": (("last", 4, 4, 0), ("deepest", 0, 4, 0), ("wake", 8, 4, 0)),
    "BBP": (("type", 0, 5, 0), ("sz", 7, 1, 0)),
    "BIP": (("payload", 0, 64, 0),),
    "CFE": (("type", 0, 5, 0), ("vector", 8, 8, 0), ("fup", 7, 1, 0)),
    "EVD": (("payload", 0, 64, 0),),
    "TRIG": (
        ("trbv", 8, 8, 0),
        ("icnt", 16, 16, 0),
        ("icntv", 6, 1, 0),
        ("mult", 5, 1, 0),
        ("fup", 7, 1, 0),
    ),
}
_DETAILS = {"PTW": "fup", "EXSTOP": "fup", "BEP": "fup", "BIP": "id", "EVD": "type"}


class Packet(NamedTuple):
    """`kind` is Intel's name for it, and `offset` its place in the stream's file.

    Two kinds are not packets: `skipped` bytes lie before the first PSB or are cut short by the
    end, and `bad` bytes go from something that is no packet up to the next PSB.
    """

    stream: str
    offset: int
    size: int
    kind: str
    payload: int
    detail: int

    @property
    def fields(self) -> dict[str, int]:
        """The payload by name. `ip` is the whole address. The highest TNT bit is the oldest."""
        if self.kind == "TNT":
            return {"bits": self.payload, "count": self.detail}
        if self.kind in _ADDRESSES:
            return {"ip": self.payload, "ipbytes": self.detail} if self.detail else {}
        fields = {
            name: (self.payload >> first & (1 << width) - 1) << shift
            for name, first, width, shift in _LAYOUTS.get(self.kind, ())
        }
        return fields | {_DETAILS[self.kind]: self.detail} if self.kind in _DETAILS else fields


class PacketCount(NamedTuple):
    packets: int
    bytes: int


def packets(session: Session, streams: Iterable[Stream] | None = None) -> Iterator[Packet]:
    """Every packet of `streams`, by default all of the session's, one stream after another."""
    for stream, extent in _extents(session, streams, pieces.PIECE_SIZE):
        spans, end, shift = iter(extent.spans), 0, 0
        for at, size, kind, payload, detail in native.Packets(extent.read(stream), errata(session)):
            while at >= end:
                offset, length = next(spans)
                end, shift = end + length, offset - end
            yield Packet(stream.file, at + shift, size, _KINDS[kind], payload, detail)


def packet_counts(
    session: Session,
    streams: Iterable[Stream] | None = None,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, PacketCount]:
    """How many packets there are of each kind that occurs, the most bytes first."""
    extents = list(_extents(session, streams, _COUNTED_AT_ONCE))

    def traces() -> Iterator[bytes | memoryview]:
        done, total = 0, sum(extent.size for _, extent in extents)
        for stream, extent in extents:
            yield extent.read(stream)
            done += extent.size
            if progress:
                progress(done, total)

    return counts_in(traces(), errata(session))


def packets_in(trace: bytes | memoryview, name: str, known_errata: int = 0) -> Iterator[Packet]:
    """Those of a bare stream."""
    for at, size, kind, payload, detail in native.Packets(trace, known_errata):
        yield Packet(name, at, size, _KINDS[kind], payload, detail)


def counts_in(
    traces: Iterable[bytes | memoryview], known_errata: int = 0
) -> dict[str, PacketCount]:
    words = [0] * 2 * len(_KINDS)
    for trace in traces:
        counts, _ = native.count_packets(trace, known_errata)
        words = [a + b for a, b in zip(words, memoryview(counts).cast("Q"), strict=True)]
    found = zip(_KINDS, map(PacketCount, words[::2], words[1::2]), strict=True)
    return {
        kind: count for kind, count in sorted(found, key=lambda k: -k[1].bytes) if count.packets
    }


def _extents(
    session: Session, streams: Iterable[Stream] | None, size: int
) -> Iterator[tuple[Stream, pieces.Extent]]:
    for stream in session.streams if streams is None else streams:
        for whole, _ in pieces.runs_of(stream):
            starts = [
                0,
                *(start for start, _ in pieces.find_cuts(session, stream, whole, size, size)),
            ]
            for start, stop in zip(starts, [*starts[1:], whole.size], strict=True):
                yield stream, whole.part(start, stop)
