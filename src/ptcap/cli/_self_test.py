"""Records a program whose every instruction is known, and checks what is decoded."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ptcap import decode
from ptcap.capture.host import Check
from ptcap.elf.file import ET_EXEC, PF_R, PF_X, PT_LOAD
from ptcap.elf.headers import HEADER, SEGMENT, file_header
from ptcap.errors import PtcapError
from ptcap.reader import Session
from ptcap.recorder import run

ROUNDS = 2000
STATUS = 42

# Each kind of packet that carries flow: taken and untaken branches, an indirect call, returns,
# and leaving and coming back for a system call.
_CODE = {
    "start": "b9" + ROUNDS.to_bytes(4, "little").hex(),  # mov ecx, ROUNDS
    "aim": "488d1d19000000",  # lea rbx, [function]
    "loop": "ffd3",  # call rbx
    "count": "ffc9",  # dec ecx
    "again": "75fa",  # jnz loop
    "getpid": "b827000000",  # mov eax, SYS_getpid
    "ask": "0f05",  # syscall
    "exit": "b83c000000",  # mov eax, SYS_exit
    "status": "bf" + STATUS.to_bytes(4, "little").hex(),  # mov edi, STATUS
    "end": "0f05",  # syscall
    "function": "f6c101",  # test cl, 1
    "choose": "7401",  # jz return
    "odd": "90",  # nop
    "return": "c3",  # ret
}
_BASE = 0x400000
_ENTRY = _BASE + HEADER.size + SEGMENT.size
_REPORT = "report this, with the output of `ptcap doctor --json`"


def program() -> bytes:
    """A static executable of one segment."""
    code = bytes.fromhex("".join(_CODE.values()))
    size = _ENTRY - _BASE + len(code)
    header = file_header(ET_EXEC, entry=_ENTRY, segments=(HEADER.size, 1))
    return header + SEGMENT.pack(PT_LOAD, PF_R | PF_X, 0, _BASE, _BASE, size, size, 4096) + code


def expected_flow() -> list[int]:
    """The address of each instruction that the program runs."""
    sizes = (len(code) // 2 for code in _CODE.values())
    addresses = dict(zip(_CODE, itertools.accumulate(sizes, initial=_ENTRY), strict=False))
    return [addresses[label] for label in _labels()]


def self_test(backend: str, perf: str | None) -> Check:
    with tempfile.TemporaryDirectory(prefix="ptcap-self-test-") as directory:
        path = Path(directory, "self-test")
        path.write_bytes(program())
        path.chmod(0o700)
        try:
            with run([path], backend=backend, perf=perf if backend == "perf" else None) as session:
                fault = _fault(session)
        except PtcapError as error:
            return Check(backend, False, error.problem, error.remedy)
    if fault:
        return Check(backend, False, fault, _REPORT)
    return Check(backend, True, f"all {len(expected_flow()):,} instructions decoded as they ran")


def _labels() -> Iterator[str]:
    yield from ("start", "aim")
    for counter in range(ROUNDS, 0, -1):
        yield from ("loop", "function", "choose", *["odd"] * (counter % 2))
        yield from ("return", "count", "again")
    yield from ("getpid", "ask", "exit", "status", "end")


def _fault(session: Session) -> str | None:
    if session.returncode != STATUS:
        return f"the program ended with status {session.returncode}, not {STATUS}"
    if session.problems:
        return session.problems[0].message
    pairs = itertools.zip_longest(decode.instructions(session), expected_flow())
    for number, (decoded, ran) in enumerate(pairs, 1):
        if isinstance(decoded, decode.Gap):
            return f"at instruction {number:,}: {decoded}"
        if decoded is None:
            return f"the trace ends before instruction {number:,}, at {ran:#x}"
        if decoded.address != ran:
            truth = "the program had ended" if ran is None else f"it ran at {ran:#x}"
            return f"instruction {number:,} was decoded at {decoded.address:#x}, but {truth}"
    return None
