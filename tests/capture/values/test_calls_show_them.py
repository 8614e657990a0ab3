"""Values in `ptcap calls`."""

import ctypes
import json

import pytest

import ptcap
from ptcap import decode
from ptcap.reader.files import checksum_of
from ptcap.reader.session import layout
from ptcap.reader.session.values import Pointer, thread_values, watched_in
from tests.capture.software.helpers import record
from tests.capture.values.helpers import FUNCTIONS, in_any_order, printed, program
from tests.support import ptcap_command


def listed(session, name):
    found = decode.function_calls(session, name, slowest=0)
    return sorted([*found.calls, *found.cut_short_calls], key=lambda call: call.number)


@pytest.mark.parametrize("case", ["threads", "tail_calls", "long_jumps", "contexts"])
def test_each_call_has_what_the_program_prints(case):
    session = record([program(), case], values=FUNCTIONS[case])
    names = [spec.partition("(")[0] for spec in FUNCTIONS[case]]
    rows = [[c.tid, name, c.arguments, c.result] for name in names for c in listed(session, name)]
    assert in_any_order(rows) == in_any_order(printed(session))


def test_strings_of_any_length_and_place():
    session = record([program("-static"), "lengths"], values="skip")
    rows = [[call.tid, "skip", [*call.arguments], call.result] for call in listed(session, "skip")]
    assert rows == printed(session)


def test_a_software_session_may_have_plain_records():
    session = record([program("-static"), "recursion"], values="fibonacci")
    packed = thread_values(session, session.target.pid, watched_in(session))
    plain = session.path / f"trace/tid{session.target.pid}.values"
    plain.write_bytes(b"".join(map(packed.records, range(packed.blocks))))
    manifest = layout.read_manifest(session.path)
    entry = next(file for file in manifest["files"] if file["file"].endswith("packed-values"))
    entry.update(file=f"trace/{plain.name}", **checksum_of(plain)._asdict())
    (session.path / layout.MANIFEST).unlink()
    layout.write_manifest(session.path / layout.MANIFEST, manifest)
    calls = listed(ptcap.load(session.path), "fibonacci")
    rows = [[call.tid, "fibonacci", call.arguments, call.result] for call in calls]
    assert in_any_order(rows) == in_any_order(printed(session))


def test_a_signal_may_come_between_a_call_and_its_first_instruction():
    session = record([program("-static"), "signals", "30"], values="square")
    count, handled = map(int, session.stdout.split())
    calls = listed(session, "square")
    own = [call for call in calls if call.arguments != (-1,)]
    assert (len(own), len(calls)) == (count, count + handled)
    known = {n: (call.arguments, call.result) for n, call in enumerate(own) if call.arguments}
    assert known == {n: ((n,), n * n) for n in known}
    assert len(known) >= count - handled


def test_strings_stay_text(tmp_path):
    text, session = '\x1b[2J"\n\\\udcff', tmp_path / "out"
    ptcap_command("run", "--values", "skip", "-o", session, "--", program(), "text", text)
    shown = r'"\x1b[2J\"\n\\\xff"'
    assert f"({shown}, 0) -> {shown}" in ptcap_command("calls", session, "skip").stdout
    assert shown in ptcap_command("calls", session, "skip", "--number", 1).stdout
    (call,) = json.loads(ptcap_command("calls", session, "skip", "--json").stdout)["calls"]
    assert (call["arguments"], call["result"], call["cut_strings"]) == ([text, 0], text, [])
    (call,) = json.loads(ptcap_command("calls", session, "main", "--json").stdout)["calls"]
    assert (call["arguments"], call["result"]) == (None, None)
    ptcap_command("verify", session)


def test_in_children_and_after_an_exec():
    binary = program()
    script = f"{binary} text first; exec {binary} text second"
    session = record(["sh", "-c", script], values=f"skip@{binary}")
    assert [call.result for call in listed(session, "skip")] == ["first", "second"]


def test_in_a_region():
    libc = ctypes.CDLL(None)
    with ptcap.trace(backend="software", values="atol(str) -> long") as region:
        libc.atol(b"42")
    (call,) = listed(region.session, "atol")
    assert (call.arguments, call.result) == (("42",), 42)


def test_a_string_that_another_thread_unmaps():
    for _ in range(2):  # once it is all translated, no stop makes the thread ask again
        session = record([program("-static"), "unmapped"], values="skip")
        assert (session.returncode, session.problems) == (0, [])
        *readable, (address,) = (call.arguments[:1] for call in listed(session, "skip"))
        assert (readable, type(address)) == ([("",)] * 3, Pointer)
