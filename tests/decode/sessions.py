"""Sessions made from trace bytes and code, as a hardware backend would have recorded them."""

import struct
from types import SimpleNamespace

import ptcap
from ptcap.reader.build.from_capture import Origin, SavedCode, build_session
from ptcap.reader.perfdata import writer

PID = 100
PMU = 8
PASS_THROUGH, CYC, MTC, TSC, NORETCOMP, PTW, BRANCH = (1 << n for n in (0, 1, 9, 10, 11, 12, 13))
MTC_PERIOD = 3
TSC_PER_CRYSTAL_TICK = 84
NOMINAL_RATIO = 20
TIMED = TSC | MTC | CYC | MTC_PERIOD << 14
BROADWELL, SKYLAKE, GOLDMONT, ALDER_LAKE = 0x3D, 0x5E, 0x5C, 0x97
TRUNCATED = 1


class Recording:
    """Its clock counts one nanosecond for each tick of the TSC, unless it is given another."""

    def __init__(
        self, directory, *, config=TIMED, model=ALDER_LAKE, kernel=False, clock=(0, 1, 0), **info
    ):
        directory.mkdir()
        (directory / "images").mkdir()
        self.directory = directory
        self.origin = SimpleNamespace(backend="perf", pid=PID, saved_code=[])
        self._model = model
        self._queues = {}
        attr = bytearray(writer.pt_attr(PMU, config))
        attr[40] &= ~(kernel << 5)  # exclude_kernel
        attr[43] |= 4  # context_switch
        self._events = [(bytes(attr), [1])]
        self._file = writer.PerfDataWriter(directory / "perf.data", self._events)
        ratios = {
            "tsc_ctc_ratio": (2 * TSC_PER_CRYSTAL_TICK, 2),
            "max_nonturbo_ratio": NOMINAL_RATIO,
        }
        self.add(writer.auxtrace_info(pmu_type=PMU, clock=clock, **ratios, **info))

    def add(self, *records):
        self._file.write(*records)
        return self

    def code(self, address, code, *, pid=PID, time=0):
        """Map generated code. For a size in place of the code, the session lacks it."""
        size = code if isinstance(code, int) else len(code)
        who = writer.SampleId(pid, pid, time, 0, 1)
        self.add(writer.mmap2(who, addr=address, size=size, pgoff=address, filename=b"//anon"))
        if not isinstance(code, int):
            with open(self.directory / "images/code", "ab") as file:
                self.origin.saved_code.append(
                    SavedCode(pid, address, size, time, "code", file.tell())
                )
                file.write(code)
        return self

    def mapping(self, mapping):
        """Map a file of this machine, as another session had it."""
        who = writer.SampleId(mapping.pid, mapping.pid, 0, 0, 1)
        place = {"addr": mapping.addr, "size": mapping.len, "pgoff": mapping.pgoff}
        name, build_id = mapping.filename.encode(), bytes.fromhex(mapping.build_id)
        return self.add(writer.mmap2(who, **place, filename=name, build_id=build_id))

    def names(self, functions, pid=PID):
        """Name generated code, from {name: (address, size)}."""
        lines = (f"{address:x} {size:x} {name}\n" for name, (address, size) in functions.items())
        text = "".join(lines).encode(errors="surrogateescape")
        (self.directory / f"images/perf-{pid}.map").write_bytes(text)
        return self

    def thread(self, tid, *, pid=PID, parent=PID, time=0):
        return self.add(writer.fork(writer.SampleId(pid, tid, time, 0, 1), parent, parent))

    def switch(self, cpu, time, tid, *, out, pid=PID, other=None):
        """With the `other` thread's pid and tid, the record is CPU-wide."""
        body = struct.pack("<ii", *other) if other else b""
        who = writer.SampleId(pid, tid, time, cpu, 1).pack()
        return self.add(writer.record(15 if other else 14, body + who, 0x2000 * out))

    def trace(self, data, *, tid=PID, cpu=None, flags=0, reference=0, announce=True):
        index, offset = self._queues.setdefault(tid if cpu is None else cpu, (len(self._queues), 0))
        self._queues[tid if cpu is None else cpu] = index, offset + len(data)
        cpu = -1 if cpu is None else cpu
        if announce:
            self.add(writer.aux(writer.SampleId(PID, tid, 0, cpu, 1), offset, len(data), flags))
        self._file.auxtrace(data, offset=offset, reference=reference, idx=index, tid=tid, cpu=cpu)
        return self

    def snapshot(self, data, **options):
        """As from a ring that has wrapped, whose offsets say nothing of what is new."""
        self.trace(data, announce=False, **options)
        self._queues = {owner: (index, 0) for owner, (index, _) in self._queues.items()}
        return self

    def session(self):
        features = writer.host_features(f"GenuineIntel,6,{self._model},1")
        self._file.finish(features | writer.event_names(self._events, "intel_pt//u"))
        build_session(self.directory, Origin(**vars(self.origin)))
        return ptcap.load(self.directory)
