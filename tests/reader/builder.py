"""Builds perf.data in each of its forms, sound or not. It shares no code with ptcap."""

import random
import struct

from ptcap.reader.perfdata.byte_source import zstd

PSB = b"\x02\x82" * 8
PSBEND = b"\x02\x23"
PT_TYPE = 8
TSC = 1 << 10
IP, TID, TIME, ID, CPU, STREAM_ID, IDENTIFIER, AUX = (1 << n for n in (0, 1, 2, 6, 7, 9, 16, 20))
USUAL = IP | TID | TIME | CPU | IDENTIFIER
TRUNCATED, OVERWRITE, PARTIAL = 1, 2, 4
PID = 100


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def psb_block(tsc, size=200):
    """A PSB+ with this TSC, then TNT packets that depend on it, `size` bytes in all."""
    start = PSB + b"\x99\x01\x19" + tsc.to_bytes(7, "little") + PSBEND
    return start + bytes(random.Random(tsc).choices(range(4, 256, 2), k=size - len(start)))


def words(*values):
    return b"".join(struct.pack("<Q", value % 2**64) for value in values)


def pair(first, second):
    return struct.pack("<ii", first, second)


def padded(text):
    return text + bytes(8 - len(text) % 8)


def string(text):
    return struct.pack("<I", len(padded(text))) + padded(text)


def record(kind, body=b"", misc=0):
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def attr(kind=PT_TYPE, config=TSC, sample_type=USUAL, size=128, **more):
    """`more` has further u64 fields, by their offset: `at32=` is read_format."""
    raw = bytearray(max(size, 128))
    flags = 1 << 5 | 1 << 18
    struct.pack_into("<IIQQQQQ", raw, 0, kind, size, config, 1, sample_type, 0, flags)
    for name, value in more.items():
        struct.pack_into("<Q", raw, int(name[2:]), value)
    return bytes(raw[:size])


class Builder:
    """Records are added in file order. The first event is Intel PT, unless `aux_kind` is None."""

    def __init__(self, *, per_cpu=True, snapshot=False, aux_kind=1, **pt_attr):
        self.events = [(attr(**pt_attr), [1])]
        self.sample_type = pt_attr.get("sample_type", USUAL)
        self.features = {9: string(b"GenuineIntel,6,78,3")}
        self.records = []
        self.per_cpu = per_cpu
        self._offsets = {}
        if aux_kind:
            info = words(aux_kind, PT_TYPE, 0, 1, 0, 1, TSC, 1 << 11, 0, snapshot, per_cpu)
            self.add(record(70, info))

    def add(self, data):
        self.records.append(data)
        return self

    def kernel(self, kind, body, misc=0, *, pid=PID, tid=None, time=0, cpu=0, id=1):
        fields = {
            TID: pair(pid, pid if tid is None else tid),
            TIME: words(time),
            ID: words(id),
            STREAM_ID: words(id),
            CPU: pair(cpu, 0),
            IDENTIFIER: words(id),
        }
        trailer = b"".join(value for bit, value in fields.items() if self.sample_type & bit)
        return self.add(record(kind, body + trailer, misc))

    def mmap2(
        self, addr, size, name, *, pgoff=0, pid=PID, time=0, prot=5, build_id=None, stat=None
    ):
        identity = bytes(24)
        if build_id:
            identity = struct.pack("<B3x20s", len(build_id), build_id)
        elif stat:
            identity = pair(stat.st_dev >> 8 & 0xFFF, stat.st_dev & 0xFF) + words(stat.st_ino, 0)
        name = name if isinstance(name, bytes) else str(name).encode(errors="surrogateescape")
        body = pair(pid, pid) + words(addr, size, pgoff) + identity + pair(prot, 2) + padded(name)
        return self.kernel(10, body, 0x4002 if build_id else 2, pid=pid, time=time)

    def comm(self, name, *, pid=PID, tid=None, time=0, exec=False):
        body = pair(pid, tid or pid) + padded(name)
        return self.kernel(3, body, 0x2000 * exec, pid=pid, tid=tid, time=time)

    def fork(self, pid, ppid, *, tid=None, time=0, kind=7, misc=0):
        body = pair(pid, ppid) + pair(tid or pid, ppid) + words(time)
        return self.kernel(kind, body, misc, pid=ppid, time=time)

    def switch(self, tid, time, *, cpu=0, out=False, other=None):
        kind, body = (14, b"") if other is None else (15, pair(other, other))
        return self.kernel(kind, body, 0x2000 * out, pid=tid, time=time, cpu=cpu)

    def aux(self, offset, size, flags=0, *, queue=0):
        who = {"cpu": queue} if self.per_cpu else {"tid": queue}
        return self.kernel(11, words(offset, size, flags), **who)

    def auxtrace(self, data, offset, *, queue=0, reference=0):
        """`queue` is a CPU, or a thread in a per-thread recording."""
        data += bytes(-len(data) % 8)
        tid, cpu = (PID, queue) if self.per_cpu else (queue, -1)
        fields = words(len(data), offset, reference) + pair(queue, tid) + pair(cpu, 0)
        return self.add(record(71, fields) + data)

    def trace(self, data, *, queue=0, flags=0):
        """The next chunk of a full trace, with its AUX record."""
        offset = self._offsets.get(queue, 0)
        self._offsets[queue] = offset + len(data)
        self.aux(offset, len(data), flags, queue=queue)
        return self.auxtrace(data, offset, queue=queue) if data else self

    def sampled(self):
        """Add the event that `sample` belongs to."""
        self.events.append((attr(1, 0, USUAL | AUX, at112=4096), [2]))
        return self

    def sample(self, data, time, *, cpu=0):
        body = words(2, 0x1000) + pair(PID, PID) + words(time, cpu, len(data)) + data
        return self.add(record(9, body))

    def compress(self, piece=50, kind=81):
        """Put the kernel's records into one zstd stream, cut regardless of their edges."""
        compressor, records, self.records = zstd().ZstdCompressor(), self.records, []
        for data in records:
            if data[0] >= 64:
                self.add(data)
                continue
            packed = compressor.compress(data, compressor.FLUSH_BLOCK)
            for at in range(0, len(packed), piece):
                part = packed[at : at + piece]
                body = part if kind == 81 else words(len(part)) + part + b"\xff" * (-len(part) % 8)
                self.add(record(kind, body))
        return self

    @property
    def data_offset(self):
        return 104 + sum(len(raw) + 16 + 8 * len(ids) for raw, ids in self.events)

    def file(self, *, finished=True):
        ids, attrs = b"", b""
        for raw, own in self.events:
            attrs += raw + words(104 + len(ids), 8 * len(own))
            ids += words(*own)
        data, table, sections = b"".join(self.records), b"", b""
        at = self.data_offset + len(data) + 16 * len(self.features)
        for _, body in sorted(self.features.items()):
            table += words(at + len(sections), len(body))
            sections += body
        header = b"PERFILE2" + words(
            104, len(attrs) // len(self.events), 104 + len(ids), len(attrs)
        )
        header += words(self.data_offset, len(data) * finished, 0, 0)
        header += sum(1 << bit for bit in self.features).to_bytes(32, "little")
        return header + ids + attrs + data + (table + sections) * finished

    def pipe(self):
        start = [record(80, words(bit) + body) for bit, body in self.features.items()]
        start += [record(64, raw + words(*ids)) for raw, ids in self.events]
        return b"".join([b"PERFILE2", words(16), *start, *self.records])


def traces(session):
    """The bytes of each stream, by its CPU or its thread."""
    return {s.tid if s.cpu is None else s.cpu: bytes(s.data) for s in session.streams}


def kinds(session):
    return [problem.kind for problem in session.problems]
