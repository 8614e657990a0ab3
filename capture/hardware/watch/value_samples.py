"""--values, by breakpoints that sample the registers. The program is not stopped or changed."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ptcap.capture.backend import Job
from ptcap.capture.hardware.plan import DEBUG_REGISTERS, VALUE_RING
from ptcap.capture.hardware.rings import MapError, Pieces, Rings
from ptcap.capture.host import explain_ptrace_denial, locked_memory, machine
from ptcap.capture.host.perf_event import (
    IOC_DISABLE,
    IOC_ENABLE,
    PERF_COUNT_SW_DUMMY,
    PERF_TYPE_SOFTWARE,
    open_event,
)
from ptcap.capture.target import procfs, ptrace
from ptcap.capture.target.code_places import Place, Scope
from ptcap.capture.target.process import Target
from ptcap.capture.values import plan, recipes
from ptcap.capture.values.plan import Hook
from ptcap.errors import UnavailableError, UsageError
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from ptcap.reader.perfdata.framing import HEADER, RecordType
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout, values

_PERF_TYPE_BREAKPOINT, _ON_EXECUTION = 5, 4
_TID, _TIME, _REGS_USER = 1 << 1, 1 << 2, 1 << 12
_SAMPLED = {
    "rax": 0,
    "rcx": 2,
    "rdx": 3,
    "rsi": 4,
    "rdi": 5,
    "rsp": 7,
    "rip": 8,
    "r8": 16,
    "r9": 17,
}
_SAMPLE = struct.Struct(f"<4xIQ8x{len(_SAMPLED)}Q")
_IN_SOFTWARE = "pass --backend software"


class _Point(NamedTuple):
    """Where a breakpoint goes, with the id of its records and the registers that they hold."""

    place: Place
    number: int
    registers: Sequence[str]


class ValuePlan(NamedTuple):
    hooks: Sequence[Hook]
    points: Sequence[_Point]

    @classmethod
    def of(cls, specs: Sequence[str], target: Target) -> ValuePlan:
        """Raises UsageError for what breakpoints cannot do."""
        scope = Scope.of(target)
        found = plan.plan(specs, scope, is_sparing=True)
        for name, _, signature, _, is_given in found:
            if is_given and _within_registers(signature) != signature:
                raise UsageError(
                    f"a breakpoint sees only the integer registers of {name}: no string, no "
                    "floating point, and six arguments at most",
                    remedy=f"give ptr for a string, or {_IN_SOFTWARE}",
                )
        hooks = [hook._replace(signature=_within_registers(hook.signature)) for hook in found]
        for hook in hooks:
            if not any(file.image.path == hook.place.path for file in scope.files):
                raise UsageError(
                    f"{hook.place.path} is not loaded at the start, so it can have no breakpoint",
                    remedy=f"attach once it is, or {_IN_SOFTWARE}",
                )
        points = [point for number, hook in enumerate(hooks) for point in _points(number, hook)]
        if len(points) > DEBUG_REGISTERS:
            raise UsageError(
                f"--values needs {len(points)} breakpoints, and the CPU has {DEBUG_REGISTERS}: one "
                "for each function, and for a result one for each of its returns",
                remedy=f"name fewer, give types with no result, or {_IN_SOFTWARE}",
            )
        return cls(hooks, points)


def _within_registers(signature: recipes.Signature) -> recipes.Signature:
    """Strings become pointers, and what lies elsewhere is not recorded."""
    parameters = []
    for parameter, found in zip(signature.parameters, recipes.locate(signature), strict=True):
        name = found[0] if found and found[1] < recipes.FIRST_XMM else None
        parameters.append(parameter and parameter._replace(type="ptr" if name == "str" else name))
    result = None if signature.result in values.FLOATS else signature.result
    return signature._replace(parameters=parameters, result="ptr" if result == "str" else result)


def _points(number: int, hook: Hook) -> list[_Point]:
    from iced_x86 import Decoder, FlowControl

    place = hook.place
    sources = recipes.for_arguments(number, hook.signature)[2:]
    points = [_Point(place._replace(size=1), number, [recipes.REGISTERS[at] for at in sources])]
    code = hook.image.elf.data[place.offset : place.offset + place.size]
    for instruction in Decoder(64, code, ip=place.offset) if hook.signature.result else ():
        if instruction.flow_control == FlowControl.RETURN and instruction.ip != place.offset:
            at = place._replace(offset=instruction.ip, size=1)
            points.append(_Point(at, values.RESULT, ["rax"]))
    return points


class ValueSamples:
    """Runs only while the trace does, so that a call with a record is also in the trace."""

    def __init__(self, job: Job, wanted: ValuePlan) -> None:
        """A held target stays held, perhaps further on. Raises UnavailableError."""
        self.size = self._lost = 0
        self._directory, target = job.directory, job.target
        self._pending: list[tuple[int, int, bytes]] = []  # the time, the thread and the record
        self._settled = 0  # the time up to which no ring can have more
        self._events: list[int] = []
        plan.describe(wanted.hooks, job.directory)
        self._points = _locate(wanted.points, target)
        inherit = target.mode != "region" and not job.options.per_thread
        self._rings = Rings(machine.online_cpus() if inherit else [-1], lambda _: VALUE_RING)
        try:
            with locked_memory.whole_budget():
                self._open(target.threads(), Flag.INHERIT if inherit else 0)
        except OSError as error:
            self._rings.close()
            if isinstance(error, MapError):
                needed = len(self._rings.cpus) * VALUE_RING.locked
                raise locked_memory.explain_refusal(needed) from None
            cause = "something else has them" if error.errno == errno.ENOSPC else error.strerror
            raise UnavailableError(
                f"the kernel gives --values no breakpoints: {cause}", remedy=_IN_SOFTWARE
            ) from None

    @property
    def descriptors(self) -> list[int]:
        return self._rings.descriptors

    @property
    def problems(self) -> list[Problem]:
        message = "calls came too fast for --values, so some threads have no values"
        return [Problem("values-lost", message, remedy=_IN_SOFTWARE)] * bool(self._lost)

    def switch(self, *, on: bool) -> None:
        for event in self._events:
            fcntl.ioctl(event, IOC_ENABLE if on else IOC_DISABLE)

    def service(self) -> None:
        """A thread's samples are spread over the rings, so the newest wait for the next round."""
        self._rings.forget_ended()
        for ring in self._rings:
            ring.take_records(self._parse)
        self._pending.sort()
        ripe = [sample for sample in self._pending if sample[0] <= self._settled]
        self._settled = self._pending[-1][0] if self._pending else self._settled
        del self._pending[: len(ripe)]
        by_thread: dict[int, list[bytes]] = {}
        for _, tid, record in ripe:
            by_thread.setdefault(tid, []).append(record)
        for tid, records in by_thread.items():
            path = self._directory / layout.TRACE / f"tid{tid}{layout.VALUES}"
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                self.size += file.write(b"".join(records))

    def finish(self) -> None:
        try:
            self.switch(on=False)
            self.service()
            self.service()
        finally:
            self._events.clear()
            self._rings.close()

    def _open(self, threads: Sequence[int], flags: int) -> None:
        flags |= Flag.USER_ONLY | Flag.WATERMARK
        with contextlib.suppress(OSError):  # before Linux 5.13
            probe = EventAttr(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY)
            os.close(open_event(probe._replace(flags=Flag.USER_ONLY | Flag.REMOVE_ON_EXEC)))
            flags |= Flag.REMOVE_ON_EXEC
        for address in self._points:
            attr = EventAttr(_PERF_TYPE_BREAKPOINT, 0, 1, _TID | _TIME | _REGS_USER, 0, flags)
            attr = attr._replace(
                wakeup_watermark=VALUE_RING.data // 8,
                sample_regs_user=sum(1 << bit for bit in _SAMPLED.values()),
                bp_type=_ON_EXECUTION,
                bp_addr=address,
                bp_len=8,
            )
            for tid in threads:
                with contextlib.suppress(ProcessLookupError):
                    for cpu in self._rings.cpus:
                        self._events.append(self._rings.open(attr, (tid, cpu))[0])

    def _parse(self, pieces: Pieces) -> None:
        records, end = b"".join(pieces), 0
        while end < len(records):
            kind, _, size = HEADER.unpack_from(records, end)
            body, end = end + HEADER.size, end + size
            self._lost += kind == RecordType.LOST
            if kind != RecordType.SAMPLE or end - body != _SAMPLE.size:
                continue
            tid, time, *words = _SAMPLE.unpack_from(records, body)
            registers = dict(zip(_SAMPLED, words, strict=True))
            if point := self._points.get(registers["rip"]):
                held = b"".join(values.KEY.pack(registers[name]) for name in point.registers)
                entry = values.pack_entry(point.number, registers["rsp"], held)
                self._pending.append((time, tid, values.KEY.pack(time) + entry))
        # The kernel tells of a loss only with the next record that fits, and none may come.
        self._lost += len(records) + HEADER.size + _SAMPLE.size > VALUE_RING.data


def _locate(points: Sequence[_Point], target: Target) -> dict[int, _Point]:
    """By their addresses. A program that has yet to start runs until its loader has mapped them."""
    if target.mode == "run" and not target.seized:
        raise explain_ptrace_denial(None)
    number = 0
    while True:
        areas = procfs.executable_areas(target.pid)
        spans = [point.place.spans(areas) for point in points]
        if all(spans) or target.mode != "run":
            return {span[0].start: p for span, p in zip(spans, points, strict=True) if span}
        ptrace.set_options(target.pid, ptrace.O_TRACESYSGOOD | ptrace.O_EXITKILL)
        ptrace.run_to_syscall(target.pid, number)
        status = os.waitpid(target.pid, ptrace.WALL)[1]
        if not os.WIFSTOPPED(status):
            target.seized = False
            target.reaped(status)
            raise UnavailableError(
                f"{target.argv[0]} ended before it had loaded the functions of --values",
                remedy="check that it runs without ptcap",
            )
        number = os.WSTOPSIG(status)
        number = 0 if status >> 16 or number == ptrace.SYSCALL_STOP else number
