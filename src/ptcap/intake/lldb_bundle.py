"""Reads the trace bundle that lldb's `trace save` writes, and its `trace load` takes."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from ptcap.elf.file import build_id_of, loaded_segments, same_build
from ptcap.errors import FormatError
from ptcap.intake.description import Entry
from ptcap.intake.given_code import Code
from ptcap.intake.survey import whole_trace
from ptcap.reader.build.from_parts import Parts
from ptcap.reader.build.image_search import within
from ptcap.reader.build.streams import Owner
from ptcap.reader.files import StrPath, open_regular
from ptcap.reader.model import SOFTWARE_CPU, Clock, Cpu
from ptcap.reader.perfdata.framing import HEADER, RecordType
from ptcap.reader.perfdata.records import MISC_SWITCH_OUT
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.tasks import ContextSwitch, TaskEvent
from ptcap.text import plural

KERNEL_ADDRESS, KERNEL_PID = 0xFFFFFFFF81000000, 1  # lldb's defaults
_SWITCH = struct.Struct("<iiiiQ")  # the other pid and tid, and a trailer of pid, tid and time
_STAND_IN = Cpu("GenuineIntel", 6, 0x7A, 0)  # what ptcap's export names for a software trace
_FIND_IT = "give the recording machine's files with --sysroot, or this one with --image"


def read(path: Path, sysroot: StrPath | None) -> tuple[Parts, list[Code]]:
    """The bundle, and the modules that were found."""
    bundle = Entry.load(path)
    if older := bundle.entry("trace"):  # up to lldb 14, with the type and the CPU
        bundle.fields |= older.fields
    if (kind := bundle.fields.get("type")) != "intel-pt":
        what = f"a bundle of type {kind!r}" if kind else "JSON, but not lldb's trace bundle"
        raise FormatError(f"{path} is {what}", remedy="name the trace.json of an intel-pt bundle")
    reader = _Reader(bundle, None if sysroot is None else Path(sysroot))
    if kernel := bundle.entry("kernel"):
        reader.add_kernel(kernel)
    else:
        for process in bundle.entries("processes"):
            reader.add_process(process)
        for cpu in bundle.entries("cpus"):
            reader.add_cpu(cpu)
    if not reader.parts.traces:
        raise bundle.fault("has no thread or CPU with an iptTrace")
    reader.parts.problems = list(dict.fromkeys(reader.parts.problems))
    return reader.parts, reader.modules


class _Reader:
    def __init__(self, bundle: Entry, sysroot: Path | None) -> None:
        self.parts = Parts("lldb", cpu=_cpu(bundle), clock=_clock(bundle))
        self.modules: list[Code] = []
        self._bundle, self._sysroot = bundle, sysroot

    def add_process(self, process: Entry) -> None:
        pid = process.number("pid", bits=31)
        self.parts.tasks.append(TaskEvent("found", 0, pid, pid, pid, pid))
        for thread in process.entries("threads"):
            tid = thread.number("tid", bits=31)
            self.parts.tasks.append(TaskEvent("found", 0, pid, tid, pid, pid))
            thread.fields.setdefault("iptTrace", thread.fields.get("traceFile"))  # the older name
            if thread.fields.get("iptTrace") is not None:
                self._add_trace(Owner(None, tid), pid, thread)
        for module in process.entries("modules"):
            self._add_module(pid, module, module.text("systemPath"), module.number("loadAddress"))

    def add_cpu(self, cpu: Entry) -> None:
        if not (clock := self.parts.clock):
            raise self._bundle.fault("has cpus, but no tscPerfZeroConversion")
        number = cpu.number("id", bits=31)
        self.parts.switches[number] = switches = self._switches(cpu, number)
        reference = clock.to_tsc(switches[0].time) if switches else 0
        if not switches:  # then any thread may have run, so none of the bundle's code is trusted
            switches.append(ContextSwitch(0, "in", -1, -1))
        self._add_trace(Owner(number, None), None, cpu, reference)
        pids = self.parts.pids
        seen = dict.fromkeys((s.pid, s.tid) for s in switches if s.pid in pids)
        self.parts.tasks += [TaskEvent("found", 0, pid, tid, pid, pid) for pid, tid in seen]

    def add_kernel(self, kernel: Entry) -> None:
        """As in lldb, each CPU counts as a thread."""
        address = kernel.number("loadAddress", default=KERNEL_ADDRESS)
        self._add_module(KERNEL_PID, kernel, kernel.text("file"), address)
        for tid, cpu in enumerate(self._bundle.entries("cpus"), KERNEL_PID):
            name = f"kernel_cpu_{cpu.number('id')}"
            self.parts.tasks.append(TaskEvent("name", 0, KERNEL_PID, tid, name=name))
            self._add_trace(Owner(None, tid), KERNEL_PID, cpu)

    def _add_trace(self, owner: Owner, pid: int | None, entry: Entry, reference: int = 0) -> None:
        self.parts.traces.append(whole_trace(owner, pid, entry.data("iptTrace"), reference))

    def _add_module(self, pid: int, module: Entry, name: str, address: int) -> None:
        is_copy = module.fields.get("file") is not None or not name.startswith("/")
        path = module.path("file" if module.fields.get("file") is not None else "systemPath")
        if self._sysroot and not (is_copy and path.exists()):
            path, is_copy = within(self._sysroot, name) or path, True
        try:
            with open_regular(path) as file:
                segments, build_id = loaded_segments(file.fileno()), build_id_of(file.fileno())
        except OSError as error:
            return self._lack("missing-image", f"{path} cannot be read ({error.strerror})")
        uuid = module.text("uuid", default="").replace("-", "").lower()
        is_checked = len(uuid) > 8  # for a file without a build-id, lldb makes up four bytes
        if not segments:
            return self._lack("missing-image", f"{path} is not an ELF file that can be loaded")
        if is_checked and not same_build(build_id, uuid):
            fault = f"{path} has build-id {build_id or 'none'}, not {uuid}"
            return self._lack("changed-image", fault)
        if not (is_checked or is_copy):
            self._lack("doubtful-image", f"{name} is this machine's, with no uuid to check it by")
        self.modules.append(Code(path, name, segments, True, address))
        self.parts.mappings += [m._replace(pid=pid, tid=pid) for m in self.modules[-1].mappings]
        return None

    def _lack(self, kind: str, message: str) -> None:
        self.parts.problems.append(Problem(kind, message, remedy=_FIND_IT))

    def _switches(self, cpu: Entry, number: int) -> list[ContextSwitch]:
        data, at, lost = cpu.data("contextSwitchTrace"), 0, 0
        found: list[ContextSwitch] = []
        while at + HEADER.size <= len(data):
            kind, misc, size = HEADER.unpack_from(data, at)
            least = HEADER.size + _SWITCH.size * (kind == RecordType.SWITCH_CPU_WIDE)
            if not least <= size <= len(data) - at:
                break
            if kind == RecordType.SWITCH_CPU_WIDE:
                *other, pid, tid, time = _SWITCH.unpack_from(data, at + HEADER.size)
                way = "out" if misc & MISC_SWITCH_OUT else "in"
                if not found and way == "in" and other[0]:  # the trace before it is the other's
                    found.append(ContextSwitch(time, "out", other[0], other[1], pid, tid))
                found.append(ContextSwitch(time, way, pid, tid, *other))
            lost += kind == RecordType.LOST
            at += size
        faults = [f"were lost in {plural(lost, 'place')}"] * bool(lost)
        faults += [f"are damaged from byte {at:,}"] * any(data[at:])
        faults += ["are missing"] * (not found and not faults and len(cpu.data("iptTrace")) > 0)
        for fault in faults:
            message = f"the thread switches of CPU {number} {fault}"
            self.parts.problems.append(Problem("lost-records", message))
        return found


def _cpu(bundle: Entry) -> Cpu | None:
    info = bundle.entry("cpuInfo")
    if not info or info.text("vendor", default="") not in ("GenuineIntel", "intel"):
        return None
    numbers = (info.number(key, bits=16) for key in ("family", "model", "stepping"))
    cpu = Cpu("GenuineIntel", *numbers)
    is_ours = os.path.exists(bundle.folder / layout.EXPORT_MARKER)
    return SOFTWARE_CPU if is_ours and cpu == _STAND_IN else cpu


def _clock(bundle: Entry) -> Clock | None:
    if not (given := bundle.entry("tscPerfZeroConversion")):
        return None
    shift, mult = given.number("timeShift", bits=6), given.number("timeMult", bits=32)
    if not mult:
        raise given.fault("has a timeMult of 0")
    return Clock(shift, mult, given.number("timeZero"))
