"""What cannot be placed in a hardware trace that has no times, or only rare ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ptcap.reader.model import KERNEL_PID, Clock, Mapping, PtConfig, is_generated
from ptcap.reader.problems import Problem
from ptcap.reader.session.address_spaces import AddressSpaces
from ptcap.reader.session.tasks import TaskEvent


def untimed_code(
    config: PtConfig, clock: Clock | None, mappings: Sequence[Mapping], events: Sequence[TaskEvent]
) -> Iterator[Problem]:
    """Without MTC or CYC, the time moves only at a PSB, and when tracing restarts."""
    if config.tsc and clock and (config.mtc or config.cyc):
        return
    spaces = AddressSpaces(mappings, events)
    pids = sorted({mapping.pid for mapping in mappings} - {KERNEL_PID})
    if not (changed := [pid for pid in pids if _replaces_code(spaces, pid)]):
        return
    if not config.tsc:
        cause = "no timestamp tells when"
        remedy = "record with timestamps: leave out --preset coverage and --pt tsc=0"
    elif not clock:
        cause = "the kernel gives no way to read the trace's timestamps"
        remedy = "use a host whose TSC is stable, or --backend software"
    else:
        cause = "the timestamps are too rare to tell when"
        remedy = "add --pt mtc=1 if the CPU has it, or pass --backend software"
    who = f"process {changed[0]}" + f" and {len(changed) - 1:,} more" * (len(changed) > 1)
    message = f"{who} ran an exec or replaced code, and {cause}: some may decode as the wrong code"
    yield Problem("untimed-code", message, remedy=remedy)


def _replaces_code(spaces: AddressSpaces, pid: int) -> bool:
    code: list[Mapping] = []
    for _, mapping in spaces.changes(pid):
        if mapping is None and code:
            return True
        if mapping and mapping.executable:
            code.append(mapping)
    furthest = None
    for mapping in sorted(code, key=lambda mapping: mapping.addr):
        if furthest and mapping.addr < furthest.end and _code_of(mapping) != _code_of(furthest):
            return True
        if not furthest or mapping.end > furthest.end:
            furthest = mapping
    return False


def _code_of(mapping: Mapping) -> tuple[str, int] | None:
    """Equal for mappings that give each address the same bytes, as far as their records tell."""
    if is_generated(mapping.filename):
        return None
    return mapping.build_id or mapping.filename, mapping.addr - mapping.pgoff
