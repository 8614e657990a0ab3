"""Hardware traces whose time seldom moves, or that have none."""

import pytest

from ptcap import decode
from ptcap.reader.perfdata import writer
from tests.decode.sessions import PID, TIMED, TSC, Recording

NOP_JMP_RAX = b"\x90\xff\xe0"
FIRST, SECOND = 0x401000, 0x7F0000001000


def trace(timed):
    """At time 10 it runs FIRST, which jumps to SECOND, which leaves."""
    header = b"\x02\x82" * 8 + (b"\x19\x0a" + bytes(6)) * timed + b"\x99\x01\x02\x23"
    enable, jump = b"\xd1" + FIRST.to_bytes(8, "little"), b"\xcd" + SECOND.to_bytes(8, "little")
    return header + enable + jump + b"\x01"


def session(path, config, *, second_at=SECOND, exec=False):
    recording = Recording(path, config=config).code(FIRST, NOP_JMP_RAX, time=5)
    if exec:
        recording.add(writer.comm(writer.SampleId(PID, PID, 15, 0, 1), b"next", exec=True))
    recording.code(second_at, NOP_JMP_RAX, time=20)
    return recording.trace(trace(bool(config & TSC))).session()


@pytest.mark.parametrize("exec", [False, True])
@pytest.mark.parametrize("config", [TSC, 0])
def test_code_is_found_though_the_time_lags_or_lacks(tmp_path, config, exec):
    recorded = session(tmp_path / "s", config, exec=exec)
    assert list(decode.addresses(recorded)[PID]) == [FIRST, FIRST + 1, SECOND, SECOND + 1]
    assert [problem.kind for problem in recorded.problems] == ["untimed-code"] * exec


def test_fine_times_are_believed(tmp_path):
    recorded = session(tmp_path / "s", TIMED, exec=True)
    assert list(decode.addresses(recorded)[PID]) == [FIRST, FIRST + 1]
    assert recorded.problems == []


@pytest.mark.parametrize(("second_at", "expected"), [(SECOND, []), (FIRST, ["untimed-code"])])
def test_a_file_in_the_place_of_another(tmp_path, second_at, expected):
    recording = Recording(tmp_path / "s", config=TSC)
    for time, address, name in ((5, FIRST, b"/gone/a"), (20, second_at, b"/gone/b")):
        who = writer.SampleId(PID, PID, time, 0, 1)
        recording.add(writer.mmap2(who, addr=address, size=4096, pgoff=0, filename=name))
    found = [problem.kind for problem in recording.trace(trace(True)).session().problems]
    assert [kind for kind in found if kind != "missing-image"] == expected
