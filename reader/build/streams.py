"""Joining the pieces of trace in a recording into one file for each CPU or thread."""

import bisect
import mmap
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ptcap.errors import FormatError
from ptcap.reader.files import BLOCK, Bytes, NewFile, blocks_of, open_regular
from ptcap.reader.model import Segment
from ptcap.reader.perfdata.framing import DAMAGED
from ptcap.reader.perfdata.records import AUX_OVERWRITE, AUX_PARTIAL, AUX_TRUNCATED, Aux
from ptcap.reader.problems import Problem
from ptcap.text import plural

CONTINUOUS, SNAPSHOT, SAMPLE = "continuous", "snapshot", "sample"
MAX_PADDING = 7
MAX_STREAMS = 1 << 20
OPEN_FILES = 32
RECENT_ENDS = 64
LISTED = 100  # problems of one kind in one stream; the rest are counted in the last

LARGER_BUFFER = (
    "record with a larger --buffer-size (for perf, -m,SIZE), or less trace: --filter, no cyc"
)
_REMEDIES = {
    "truncated": LARGER_BUFFER,
    "partial": "keep virtual machines off the traced CPUs, since PT stops while one runs",
    "gap": LARGER_BUFFER,
}


class Owner(NamedTuple):
    """Whose buffer it is. Exactly one is None."""

    cpu: int | None
    tid: int | None

    @property
    def name(self) -> str:
        return f"tid{self.tid}" if self.cpu is None else f"cpu{self.cpu}"

    def __str__(self) -> str:
        return f"thread {self.tid}" if self.cpu is None else f"CPU {self.cpu}"


def owner_of(cpu: int, tid: int) -> Owner:
    return Owner(None, tid) if cpu < 0 else Owner(cpu, None)


class Facts(NamedTuple):
    """What is known only once the whole recording has been read."""

    have_tsc: bool
    cut: bool
    overlaps: bool  # whether a snapshot can repeat the one before
    true_offsets: bool  # whether snapshots' offsets are known to be places in their ring


class Ledger:
    """The kernel's account of one buffer, from its AUX records. Offsets are the AUX stream's."""

    def __init__(self) -> None:
        self.ends: deque[int] = deque(maxlen=RECENT_ENDS)
        self.start: int | None = None
        self.end = 0
        self.losses: list[tuple[str, int, int]] = []

    def add(self, record: Aux) -> None:
        _, start, size, flags, _ = record
        self.ends.append(start + size)
        if size and not flags & AUX_OVERWRITE:
            self.start = start if self.start is None else min(self.start, start)
            self.end = max(self.end, start + size)
        if flags & AUX_TRUNCATED:
            self.losses.append(("truncated", start + size, start + size))
        if flags & AUX_PARTIAL:
            self.losses.append(("partial", start, start + size))


class _Run(NamedTuple):
    """Bytes that were next to each other in the AUX area."""

    offset: int  # in the stream's file
    kind: str
    aux_offset: int
    reference: int


class StreamWriter:
    """One stream's file.

    A chunk's padding shows only in the next chunk's offset, or in the AUX records. So the zeros
    that end a chunk, up to 7 of them, are held back until one of those has been seen.
    """

    def __init__(
        self, directory: Path, name: str, owner: Owner, ledger: Ledger, *, stays_cached: bool = True
    ) -> None:
        self.name = name
        self.owner = owner
        self.file = NewFile(directory / name, stays_cached=stays_cached)
        self.segments: list[Segment] = []
        self.problems: list[Problem] = []
        self._ledger = ledger
        self._runs: list[_Run] = []
        self._held = 0
        self._aux_end = 0  # of the bytes written, without those held back
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, aux_offset: int, reference: int, blocks: Iterable[Bytes]) -> int:
        """Append a chunk, a snapshot or a sample, and return its size."""
        same = bool(self._runs) and kind == self._runs[-1].kind == CONTINUOUS
        if same and 0 <= aux_offset - self._aux_end <= self._held:
            self._release(aux_offset - self._aux_end)
        else:
            self._release_by_ledger()
            if same:
                self._report_gap(aux_offset - self._aux_end)
            self._runs.append(_Run(self.file.size, kind, aux_offset, reference))
        size = 0
        for block in blocks:
            size += len(block)
            zeros = 0 if kind == SAMPLE or block[-1] else _zeros_ending(block)
            if zeros == len(block):
                self.file.write(bytes(max(0, self._held + zeros - MAX_PADDING)))
                self._held = min(self._held + zeros, MAX_PADDING)
            else:
                self._release(self._held)
                self.file.write(memoryview(block)[: len(block) - zeros])
                self._held = zeros
        self._aux_end = aux_offset + size - self._held
        return size

    def share(self, aux_offset: int, descriptor: int, start: int, size: int) -> None:
        """The chunk that is about to be added stands at `start` of a file."""
        if self.file.size == self._aux_end and 0 <= aux_offset - self._aux_end <= self._held:
            self.file.share(descriptor, start, size - MAX_PADDING, aux_offset)

    def add_whole(
        self, kind: str, aux_offset: int, reference: int, blocks: Iterable[Bytes], size: int
    ) -> None:
        """Append a chunk, unless the input ends before `size` bytes of it have come."""
        before = self.file.checksum, self._held, self._aux_end, len(self._runs), len(self.problems)
        if self.add(kind, aux_offset, reference, blocks) < size:
            checksum, self._held, self._aux_end, runs, problems = before
            self.file.rewind(checksum)
            del self._runs[runs:], self.problems[problems:]

    def finish(self, facts: Facts) -> None:
        """Close the file, and work out `segments` and `problems`."""
        self._release_by_ledger()
        self.file.close()
        self.segments = []
        ends = [*(run.offset for run in self._runs[1:]), self.file.size]
        spans = [(run, end - run.offset) for run, end in zip(self._runs, ends, strict=False)]
        if all(run.kind == CONTINUOUS for run in self._runs):
            self._split_at_losses(spans)
            if spans and not facts.cut:
                self._check_ends()
        else:
            self._trim_windows(self._in_time_order(spans), facts)
            for kind, _, _ in self._ledger.losses:
                self._report(kind, None, f"the kernel marked trace of {self.owner} as {kind}")
        for kind, count in self._counts.items():
            if count > LISTED:
                message = f"{self.owner} has {count - LISTED:,} more losses of this kind"
                self.problems.append(Problem(kind, message, self.name, None, _REMEDIES[kind]))

    def _release(self, zeros: int) -> None:
        if zeros:
            self.file.write(bytes(zeros))
        self._aux_end += zeros
        self._held = 0

    def _release_by_ledger(self) -> None:
        """Keep the held zeros up to where an AUX record ends. If none does, keep them all."""
        if self._held:
            fits = (end - self._aux_end for end in self._ledger.ends)
            self._release(max((n for n in fits if 0 <= n <= self._held), default=self._held))

    def _report(self, kind: str, position: int | None, message: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= LISTED:
            self.problems.append(Problem(kind, message, self.name, position, _REMEDIES[kind]))

    def _report_gap(self, missing: int, position: int | None = None) -> None:
        at = self.file.size if position is None else position
        fault = "skips" if missing > 0 else "goes back by"
        message = f"the trace of {self.owner} {fault} {plural(abs(missing), 'byte')} at byte {at:,}"
        self._report("gap", at, message)

    def _check_ends(self) -> None:
        """Notice trace that the kernel wrote before the first chunk or after the last."""
        ledger, first = self._ledger, self._runs[0]
        if ledger.start is not None and ledger.start < first.aux_offset:
            self._report_gap(first.aux_offset - ledger.start, 0)
        if ledger.end > self._aux_end:
            self._report_gap(ledger.end - self._aux_end)

    def _split_at_losses(self, spans: list[tuple[_Run, int]]) -> None:
        by_aux = sorted(spans, key=lambda span: span[0].aux_offset)
        starts = [run.aux_offset for run, _ in by_aux]

        def position(aux_offset: int) -> int:
            index = bisect.bisect_right(starts, aux_offset) - 1
            if index < 0:
                return 0
            run, size = by_aux[index]
            return run.offset + min(aux_offset - run.aux_offset, size)

        breaks = {0, self.file.size, *(run.offset for run in self._runs)}
        for kind, aux_start, aux_end in sorted(set(self._ledger.losses), key=lambda loss: loss[1:]):
            start, end = position(aux_start), position(aux_end)
            breaks |= {start, end}
            if kind == "truncated":
                message = f"the buffer of {self.owner} filled, and trace was lost at byte {end:,}"
            else:
                message = f"the trace of {self.owner} has holes between bytes {start:,} and {end:,}"
            self._report(kind, start, message)
        offsets = [run.offset for run in self._runs]
        edges = sorted(breaks)
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            reference = self._runs[bisect.bisect_right(offsets, start) - 1].reference
            self.segments.append(Segment(start, end - start, CONTINUOUS, reference, start, False))

    def _in_time_order(self, spans: list[tuple[_Run, int]]) -> list[tuple[_Run, int]]:
        """Rewrite the file if need be: a snapshot can overtake samples that wait in their ring."""
        ordered = sorted(spans, key=lambda span: span[0].reference)
        if ordered == spans or not all(run.reference for run, _ in spans):
            return spans
        with open_regular(self.file.path) as unordered:
            self.file.path.unlink()
            with NewFile(self.file.path) as self.file:
                for index, (run, size) in enumerate(ordered):
                    ordered[index] = run._replace(offset=self.file.size), size
                    for block in blocks_of(unordered.fileno(), run.offset, run.offset + size):
                        self.file.write(block)
        return ordered

    def _trim_windows(self, spans: list[tuple[_Run, int]], facts: Facts) -> None:
        from ptcap.reader.build.snapshot_overlap import Overlaps

        if not self.file.size:
            return
        with (
            open_regular(self.file.path) as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as trace,
        ):
            overlaps, released = Overlaps(trace, facts.have_tsc), 0
            next_offsets = range(0)  # in the AUX stream, allowing for padding
            for run, size in spans:
                window, new, joins = range(run.offset, run.offset + size), run.offset, False
                if facts.overlaps:
                    adjoins = facts.true_offsets and run.aux_offset in next_offsets
                    new, joins = overlaps.find_new(window, adjoins=adjoins)
                aux_end = run.aux_offset + size
                next_offsets = range(aux_end - MAX_PADDING, aux_end + 1)
                if size:
                    self.segments.append(
                        Segment(run.offset, size, run.kind, run.reference, new, joins)
                    )
                if window.stop - released > 16 * BLOCK:
                    trace.madvise(mmap.MADV_DONTNEED)
                    released = window.stop


def _zeros_ending(block: Bytes) -> int:
    tail = bytes(block[-MAX_PADDING:])
    return len(tail) - len(tail.rstrip(b"\0"))


class Streams:
    """The streams of a recording, of which only a few are open at a time."""

    def __init__(self, directory: Path, *, stays_cached: bool = True) -> None:
        self._stays_cached = stays_cached
        self.ledgers: defaultdict[Owner, Ledger] = defaultdict(Ledger)
        self._directory = directory
        self._writers: dict[tuple[int, Owner], StreamWriter] = {}
        self._open: dict[StreamWriter, None] = {}
        self._names: Counter[Owner] = Counter()

    def writer(self, owner: Owner, idx: int = 0) -> StreamWriter:
        """`idx`, perf's number for the buffer, tells apart two threads with one id."""
        writer = self._writers.get((idx, owner)) or self._create(idx, owner)
        if writer not in self._open:
            if len(self._open) == OPEN_FILES:
                self.close()
            self._open[writer] = None
        return writer

    def _create(self, idx: int, owner: Owner) -> StreamWriter:
        if len(self._writers) == MAX_STREAMS:
            raise FormatError(f"the recording has over {MAX_STREAMS:,} buffers", remedy=DAMAGED)
        (self._directory / "trace").mkdir(exist_ok=True)
        self._names[owner] += 1
        suffix = ""
        if self._names[owner] > 1:  # a thread id that was used again
            suffix = f"-{self._names[owner]}"
            self.ledgers[owner] = Ledger()
        name = f"trace/{owner.name}{suffix}.pt"
        writer = StreamWriter(
            self._directory, name, owner, self.ledgers[owner], stays_cached=self._stays_cached
        )
        self._writers[idx, owner] = writer
        return writer

    def set_aside(self, owner: Owner, idx: int) -> StreamWriter | None:
        """Close a stream, and forget it until `take_back`. It must be its owner's only one."""
        if writer := self._writers.pop((idx, owner), None):
            writer.file.close()
            self._open.pop(writer, None)
            del self._names[owner], self.ledgers[owner]
        return writer

    def take_back(self, idx: int, writer: StreamWriter) -> None:
        self._writers[idx, writer.owner] = writer
        self._names[writer.owner], self.ledgers[writer.owner] = 1, Ledger()

    def close(self) -> None:
        for writer in self._open:
            writer.file.close()
        self._open.clear()

    def finish(self, facts: Facts) -> tuple[list[StreamWriter], list[Problem]]:
        """The streams that hold any trace, in order of CPU or thread, and every loss."""
        self.close()
        writers = sorted(self._writers.values(), key=lambda w: (w.owner.cpu or 0, w.owner.tid or 0))
        problems = []
        for writer in writers:
            writer.finish(facts)
            if writer.file.size:
                problems += writer.problems
            else:
                writer.file.path.unlink(missing_ok=True)
        writers = [writer for writer in writers if writer.file.size]
        traced = {writer.owner for writer in writers}
        for owner, ledger in self.ledgers.items():
            if owner not in traced and (ledger.losses or (ledger.end and not facts.cut)):
                kind = ledger.losses[0][0] if ledger.losses else "gap"
                message = f"all the trace of {owner} was lost"
                problems.append(Problem(kind, message, remedy=_REMEDIES[kind]))
        return writers, problems
